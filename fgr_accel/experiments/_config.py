"""A recipe's settings: defaults, then a YAML file, then flags."""

import argparse
import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_origin

import pydantic
import yaml
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fgr_accel._files import check_stamp, stamp
from fgr_accel.data import CORRUPTIONS, EXTRA_CORRUPTIONS
from fgr_accel.data._files import image_files


class Method(NamedTuple):
    title: str
    focal: bool
    rectified: bool


METHODS = {
    "ce": Method("Cross-entropy", focal=False, rectified=False),
    "dual_focal": Method("Dual focal", focal=True, rectified=False),
    "fgr": Method("FGR", focal=True, rectified=True),
    "fgr_ce": Method("FGR on cross-entropy", focal=False, rectified=True),
}


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


T = TypeVar("T")
Several = Annotated[list[T], pydantic.BeforeValidator(_listed)]


def _option(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Config(pydantic.BaseModel):
    """Every key of a recipe's YAML file. Each is also a flag: `batch_size` is `--batch-size`."""

    model_config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=())

    data: str = _option("digits", "a Hub id, a Parquet folder, an image folder, or digits (built in)")
    image_column: str | None = _option(None, "default: the first image column")
    label_column: str | None = _option(None, "default: label, labels or fine_label")
    holdout: float = _option(0.1, "share of the training images for each held-out split that is missing", gt=0, lt=1)
    max_images: PositiveInt | None = _option(None, "use at most this many images of each split, for a trial")
    image_size: PositiveInt | None = _option(None, "default: a pretrained model's own, else the images', up to 224")
    augment: Literal["none", "crop", "crop_flip", "resized_crop"] | None = _option(
        None,
        "none, crop, crop_flip or resized_crop; default: crop for digits, crop_flip up to 64 px, else resized_crop",
    )

    model: str = _option("resnet10t", "any timm model")
    model_args: dict[str, Any] = _option({}, "for timm.create_model, such as '{drop_rate: 0.1}'")
    pretrained: bool = _option(False, "fine-tune timm's weights under a new head")
    checkpoint: str | None = _option(None, "a timm folder, or weights for --model, to run the second stage on")
    freeze_backbone: bool | None = _option(None, "train the head alone; default: only with --checkpoint")

    method: Several[Literal["ce", "dual_focal", "fgr", "fgr_ce"]] = _option(
        ["fgr"], "one or more of ce, dual_focal, fgr (on dual focal loss), fgr_ce", min_length=1
    )
    gamma: Several[NonNegativeFloat] = _option(
        [0.5, 1, 2, 3, 5], "dual focal's gamma, or candidates to choose from on validation data", min_length=1
    )
    rho: float = _option(0.05, "share of the images to filter", ge=0, le=1)
    quality: Several[Annotated[int, Field(ge=1, le=100)]] = _option([15, 18, 25], "JPEG qualities", min_length=1)
    scope: Literal["head", "all"] = _option("head", "whose gradient is projected: head or all")
    fgr_start: NonNegativeInt | None = _option(
        None, "first FGR epoch, from 0; default: 4/7 in, or 0 for trained weights"
    )

    epochs: PositiveInt = _option(10, "passes over the training split")
    batch_size: int = _option(64, "for each process", ge=2)
    accumulation: PositiveInt = _option(1, "batches for each optimizer step")
    optimizer: str = _option("adamw", "any timm optimizer; momentum is SGD, and sgd is SGD with Nesterov")
    lr: PositiveFloat | None = _option(
        None, "default: 3e-4 to fine-tune a whole trained model (a new head gets ten times this), else 1e-3"
    )
    weight_decay: NonNegativeFloat = _option(5e-4, "on weights, not on biases and norms")
    warmup_epochs: NonNegativeFloat = _option(0.5, "linear warm-up")
    milestones: Several[PositiveInt] = _option([], "epochs at which the rate drops tenfold; default: cosine decay")
    clip_norm: NonNegativeFloat = _option(2.0, "largest gradient norm; 0 turns clipping off")
    mixed_precision: Literal["no", "fp16", "bf16"] | None = _option(None, "no, fp16 or bf16; default: the launcher's")
    seed: Several[NonNegativeInt] = _option([0], "one run for each", min_length=1)

    shifts: Several[str] = _option(
        ["gaussian_noise", "gaussian_blur", "contrast"],
        "corruptions to test on, or all for the standard 15",
        min_length=1,
    )
    frost: str | None = _option(None, "a folder of frost photographs; default: a texture is made")
    severities: Several[Annotated[int, Field(ge=1, le=5)]] = _option([1, 3, 5], "of the test shifts", min_length=1)
    output: str | None = _option(None, "the run folder; default: one under runs/, named after the settings")
    workers: NonNegativeInt = _option(4, "loader processes, for sets too large to keep in memory")
    trackers: Several[str] = _option([], "Accelerate trackers, such as tensorboard or wandb")
    push_to_hub: str | None = _option(None, "a Hub repository, owner/name, for the calibrated checkpoint")
    public: bool = _option(False, "make that repository public if it is new")

    @pydantic.field_validator("mixed_precision", mode="before")
    @classmethod
    def _bare_no(cls, value: Any) -> Any:
        return "no" if value is False else value  # YAML reads a bare `no` as false

    @pydantic.field_validator("shifts")
    @classmethod
    def _known_shifts(cls, names: list[str]) -> list[str]:
        if not set(names) <= {"all", *CORRUPTIONS, *EXTRA_CORRUPTIONS}:
            raise ValueError(f"choose all, or from {', '.join(CORRUPTIONS + EXTRA_CORRUPTIONS)}")
        return [shift for name in names for shift in (CORRUPTIONS if name == "all" else [name])]

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> "Config":
        if self.fgr_start is not None and self.fgr_start >= self.epochs:
            raise ValueError(f"fgr_start ({self.fgr_start}) must be below epochs ({self.epochs}), or FGR never runs")
        if self.frost is not None and not image_files(Path(self.frost)):
            raise ValueError(f"there is no image in the frost folder {self.frost}")
        if self.push_to_hub and len(self.method) * len(self.seed) > 1:
            raise ValueError("push_to_hub takes one method and one seed; push others with `fgr-accel push`")
        if self.checkpoint and self.pretrained:
            raise ValueError("give either checkpoint or pretrained, not both")
        return self


def parse_config(argv: Sequence[str] | None = None, description: str | None = None) -> Config:
    """Read `--config FILE` and the flags that override it. Bad settings end the program with their cause."""
    parser = argparse.ArgumentParser(
        description=description,
        usage="%(prog)s [--config FILE] [--KEY VALUE ...]",
        argument_default=argparse.SUPPRESS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="FILE", help="a YAML file with any of the keys below")
    for name, field in Config.model_fields.items():
        options: dict[str, Any] = {"metavar": "X"}
        if field.annotation in (bool, bool | None):
            options = {"action": argparse.BooleanOptionalAction}
        elif get_origin(field.annotation) is list:
            options["nargs"] = "*"
        shown = " ".join(map(str, field.default)) if isinstance(field.default, list) else field.default
        text = f"{field.description} (default: {shown})" if shown else field.description
        parser.add_argument(*dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"]), help=text, **options)
    known, unknown = parser.parse_known_args(argv)
    if unknown:
        parser.error(_unknown(unknown[0].lstrip("-").split("=")[0].replace("-", "_")))
    flags = dict(vars(known))
    try:
        if "model_args" in flags:
            flags["model_args"] = yaml.safe_load(flags["model_args"])
        stored = yaml.safe_load(Path(flags.pop("config")).read_bytes()) or {} if "config" in flags else {}
        if not isinstance(stored, dict):
            parser.error("the config file must hold lines of the form `key: value`")
        if "format" in stored:  # a run folder's own config
            check_stamp({key: stored.pop(key, None) for key in stamp("run")}, "run", known.config)
        return Config.model_validate({str(key).replace("-", "_"): value for key, value in stored.items()} | flags)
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
    return f"{key}: {problem['msg'].lower()}, got {problem['input']!r}"


def _unknown(key: str) -> str:
    near = difflib.get_close_matches(key.lower(), Config.model_fields, n=1)
    return f"unknown config key {key!r} ({f'did you mean {near[0]!r}?' if near else '--help lists the keys'})"
