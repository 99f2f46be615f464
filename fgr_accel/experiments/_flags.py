"""Reads a recipe's settings: defaults, then a YAML file, then flags."""

import argparse
import difflib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_origin

import pydantic
import yaml

from fgr_accel._core.plugins import import_module, is_plugin_name
from fgr_accel.experiments._config import Config, facts_of

# The sections of --help. A key goes into the first whose facts it was declared with.
_SECTIONS: dict[str, dict[str, str]] = {
    "scoring": {"affects": "scoring"},
    "the data and its batches": {"describes": "testing"},
    "the model and its preprocessing": {"describes": "model"},
    "training": {"affects": "training"},
    "which runs to make, and where they go": {},
}
_COMMON = ("data", "model", "pretrained", "method", "epochs", "batch_size", "lr", "image_size", "shifts", "output")
_KEYS_THAT_NAME_CODE = ("method", "calibrator", "compare", "calibrators")


def parse_config(argv: Sequence[str] | None = None, description: str | None = None) -> Config:
    """Read `--config FILE` and the flags that override it. Bad settings end the program with their cause.

    Args:
        argv: The arguments. Default: those of the process.
        description: The text at the top of `--help`.

    Returns:
        The checked settings.

    Examples:
        >>> parse_config(["--method", "ce", "fgr_wide", "--epochs", "3"]).method
        ['ce', 'fgr_wide']
    """
    parser = new_parser(description, "%(prog)s [--config FILE] [--KEY VALUE ...]")
    parser.add_argument("--config", metavar="FILE", default=None, help="a YAML file with any of the keys below")
    add_flags(parser, Config.model_fields)
    arguments, flags = parse(parser, argv)
    with explained(parser):
        stored = {} if arguments.config is None else read_settings(Path(arguments.config))
        stored.pop("reproduce", None)
        refuse_unasked_code(stored, flags, arguments.modules)
        config = Config.model_validate(stored | flags)
    if "gamma" in flags:
        _refuse_gamma_for_another_loss(parser, config)
    return config


def _refuse_gamma_for_another_loss(parser: argparse.ArgumentParser, config: Config) -> None:
    from fgr_accel.experiments._methods import method_info

    losses = [method_info(method_info(name).loss_name or name) for name in config.method]
    own = [loss.name for loss in losses if "gamma" in loss.settings]
    if own and not any(loss.searches_gamma for loss in losses):
        parser.error(
            f"--gamma is the dual focal loss's; give --method-args '{{{own[0]}: {{gamma: {config.gamma[0]:g}}}}}'"
        )


def new_parser(description: str | None, usage: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, usage=usage, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="import your own module first: one that a config file names, or that defines a checkpoint's calibrator",
    )
    return parser


def add_flags(
    parser: argparse.ArgumentParser, keys: Collection[str], defaults: Mapping[str, Any] | None = None
) -> None:
    """Add a flag for each of these keys of `Config`. `defaults` are shown in place of the config's."""
    sections: dict[str, Any] = {}
    for name in dict.fromkeys([*_COMMON, *Config.model_fields]):
        if name not in keys:
            continue
        field = Config.model_fields[name]
        title = next(title for title, facts in _SECTIONS.items() if facts.items() <= facts_of(name).items())
        if name in _COMMON:
            title = "the common flags"
        if title not in sections:
            sections[title] = parser.add_argument_group(title)
        options: dict[str, Any] = {"dest": f"config.{name}", "default": argparse.SUPPRESS}
        if field.annotation in (bool, bool | None):
            options["action"] = argparse.BooleanOptionalAction
        else:
            options["metavar"] = name.split("_")[-1].upper()
        if get_origin(field.annotation) is list or name in ("mean", "std"):
            options["nargs"] = "*"
        default = (defaults or {}).get(name, field.default)
        shown = " ".join(map(str, default)) if isinstance(default, list) else default
        is_shown = shown and "default:" not in str(field.description)
        text = f"{field.description} (default: {shown})" if is_shown else field.description
        sections[title].add_argument(f"--{name.replace('_', '-')}", help=text, **options)
        if "_" in name:
            sections[title].add_argument(f"--{name}", help=argparse.SUPPRESS, **options)


def refuse_unasked_code(stored: Mapping[str, Any], flags: Collection[str], modules: Collection[str]) -> None:
    """A config file may be a stranger's, so a module that it names is imported only if `--import` names it too."""
    from fgr_accel.calibrators._registry import inside_cord

    for key, value in stored.items():
        if isinstance(value, dict):
            refuse_unasked_code(value, flags, modules)
        elif key in _KEYS_THAT_NAME_CODE and key not in flags:
            for name in filter(is_plugin_name, _texts_in(value)):
                module = (name.split("+")[-1] if key == "method" else inside_cord(name) or name).partition(":")[0]
                if module not in modules:
                    raise ValueError(f"it names the code {name!r}. If you trust that, add --import {module}")


def _texts_in(value: Any) -> list[str]:
    return [text for item in value for text in _texts_in(item)] if isinstance(value, list) else [str(value)]


def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> tuple[argparse.Namespace, dict[str, Any]]:
    """The parser's own arguments, and the config keys that were given. It imports the modules of `--import`."""
    known, unknown = parser.parse_known_args(argv)
    if unknown and not unknown[0].startswith("-"):
        parser.error(f"{unknown[0]!r} is one value too many: the flag before it takes a single one")
    if unknown:
        key = unknown[0].lstrip("-").split("=")[0].replace("-", "_")
        parser.error(f"{unknown[0]} has no use here; see --help" if key in Config.model_fields else _unknown(key))
    flags = {key.removeprefix("config."): value for key, value in vars(known).items() if key.startswith("config.")}
    try:
        for module in known.modules:
            import_module(module)
    except ValueError as error:
        parser.error(str(error))
    with explained(parser):
        return known, flags | {
            key: yaml.safe_load(flags[key]) for key in ("model_args", "method_args", "optimizer_args") if key in flags
        }


def read_settings(path: Path, seen: Sequence[Path] = ()) -> dict[str, Any]:
    """A file's keys, over those of the file beside it that its key `extends` names."""
    stored = yaml.safe_load(path.read_bytes()) or {}
    if not isinstance(stored, dict):
        raise ValueError("the config file must hold lines of the form `key: value`")
    if "format" in stored:  # a run folder's own config
        from fgr_accel._core.files import check_stamp, stamp

        check_stamp({key: stored.pop(key, None) for key in stamp("run")}, "run", path)
        # It lists every key, so one that it lacks is newer than the run, and must not take today's implied value.
        stored = {key: Config.model_fields[key].default for key in ("head_first", "kinds")} | stored
    stored = {str(key).replace("-", "_"): value for key, value in stored.items()}
    if "extends" not in stored:
        return stored
    if path.resolve() in seen:
        raise ValueError(f"{path} extends itself")
    parent = path.parent / str(stored.pop("extends"))
    if not parent.is_file():
        raise ValueError(f"there is no {parent}; extends is relative to the folder of {path.name}")
    base = read_settings(parent, [*seen, path.resolve()])
    own, inherited = stored.get("reproduce", {}), base.get("reproduce")
    if isinstance(own, dict) and isinstance(inherited, dict):
        small = {
            key: value
            for key, value in inherited.get("small", {}).items()
            if key not in {"method", "seed"} & set(stored)
        }
        other_data = (
            {"published": {}, "title": path.stem} if stored.get("data", base.get("data")) != base.get("data") else {}
        )
        stored["reproduce"] = inherited | other_data | own | {"small": small | own.get("small", {})}
    return base | stored


@contextmanager
def explained(parser: argparse.ArgumentParser) -> Iterator[None]:
    try:
        yield
    except pydantic.ValidationError as error:
        parser.error("; ".join(map(_describe, error.errors())))
    except (OSError, ValueError, yaml.YAMLError) as error:
        parser.error(f"cannot read the config: {error}")


def _describe(problem: Any) -> str:
    if not problem["loc"]:
        return str(problem["ctx"]["error"])
    key = problem["loc"][0]
    if problem["type"] == "extra_forbidden":
        return _unknown(key)
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']} (got {problem['input']!r})"
    return f"{key}: {problem['msg'].lower()}, got {problem['input']!r}"


def _unknown(key: str) -> str:
    near = difflib.get_close_matches(key.lower(), Config.model_fields, n=1)
    return f"unknown config key {key!r} ({f'did you mean {near[0]!r}?' if near else '--help lists the keys'})"
