"""Describes what a user of the library can rely on, in the form of the JSON records beside this file."""

import argparse
import contextlib
import importlib
import inspect
import json
import runpy
from pathlib import Path
from unittest import mock

from fgr_accel._papers._plan import Plan
from fgr_accel._papers._study_jobs import Study
from fgr_accel.cli import main
from fgr_accel.experiments import Config, reproduce, run_experiment
from fgr_accel.experiments._flags import read_settings
from fgr_accel.experiments._identity import digest, run_settings, training_name
from tests.helpers import ROOT

CONFIGS = ROOT / "recipes" / "configs"
TINY = {
    "model": "vit_tiny_patch16_224",
    "model_args": {"patch_size": 16, "embed_dim": 8, "depth": 1, "num_heads": 1, "global_pool": "avg"},
    "augment": "none",
    "epochs": 3,
    "fgr_start": 1,
    "max_images": 640,
    "batch_size": 32,
    "lr": 0.01,
    "gamma": [1],
    "shifts": ["gaussian_noise"],
    "severities": [3],
    "save_checkpoint": False,
}
SMOKE_RUNS = {
    "training": TINY | {"method": ["ce", "fgr"], "rho": 0.25, "augment": "crop"},
    "cached features": TINY | {"method": ["ce", "fgr"], "rho": 0.25, "cache_features": True},
    "post-hoc": TINY | {"method": ["ce"], "compare": ["pseudocal", "oracle", "cord_vector", "cpcs", "shift_aware"]},
}
UNFINISHED = TINY | {"method": ["fgr"], "rho": 0.25, "output": "run"}


def find(name):
    """The object that a name such as `fgr_accel.metrics:Accumulator.update` stands for."""
    module, path = name.split(":")
    found = importlib.import_module(module)
    for part in path.split("."):
        found = getattr(found, part)
    return found


def parameters(function):
    """Each parameter as its name, its kind, and its default, which is None if it is required."""
    described = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.default is parameter.empty:
            default = None
        else:
            default = getattr(parameter.default, "__name__", repr(parameter.default))
        described.append([parameter.name, parameter.kind.name, default])
    return described


class _ParserFound(BaseException):
    pass


def parser_of(command):
    """The parser of `fgr-accel NAME` or of a recipe, taken at the moment when it would read its arguments."""

    def stop(parser, *_, **__):
        raise _ParserFound(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop):
            if command.endswith(".py"):
                runpy.run_path(str(ROOT / "recipes" / command), run_name="__main__")
            else:
                main([*command.split()[1:], "--help"])
    except _ParserFound as found:
        (parser,) = found.args
    for name in command.split()[1:]:
        (commands,) = (action for action in parser._actions if action.nargs == argparse.PARSER)
        parser = commands.choices[name]
    return parser


def flags(command):
    """Each spelling of each flag. Positional arguments go by their position."""
    actions = parser_of(command)._actions
    named = {spelling: action for action in actions for spelling in action.option_strings}
    positional = [action for action in actions if not action.option_strings]
    named |= {f"argument {index}": action for index, action in enumerate(positional)}
    return {
        name: {
            "default": repr(action.default),
            "nargs": action.nargs,
            "required": action.required,
            "choices": None if action.choices is None else sorted(map(str, action.choices)),
        }
        for name, action in named.items()
    }


def run_hashes(config, scale, changes):
    """The hashes in a config's run folder names and training names. A constant stands for the data's digest."""
    stored = read_settings(CONFIGS / f"{config}.yaml") | {"data_root": "data"} | changes
    stored.setdefault("reproduce", {"title": config})
    if stored["reproduce"].get("study"):
        return {"settings": digest(Study(stored, scale, {}).settings.model_dump())[:16]}
    plan, digests = Plan.of(stored, scale, {}), {"data": "0"}
    settings = [run_settings(variant, 1) for variant in plan.variants]
    trainings = [
        training_name(settings[index], digests, method, gamma, seed)
        for index, method, seed in plan.jobs()
        for gamma in (None, *plan.variants[index].gamma)
    ]
    return {"folders": [digest(each, digests)[:8] for each in settings], "trainings": digest(trainings)[:16]}


def sweep_folders(output):
    """The names that a real sweep gives its folders, with every open setting resolved and the data's own digest."""
    reproduce(CONFIGS, ["cifar10", "--scale", "smoke", "--method", "ce", "fgr", "--output", str(output)])
    return sorted(f"{part}/{path.name}" for part in ("scored", "trained") for path in (output / part).glob("[!.]*"))


def results(settings, parent):
    """Run in the folder `parent`. Returns the run folder's name, and its main numbers by their path in results.json."""
    with contextlib.chdir(parent):
        folder = Path(run_experiment(Config(**settings))).absolute()
    numbers = {}

    def gather(path, value):
        if isinstance(value, dict):
            for key, inner in value.items():
                gather(f"{path} > {key}", inner)
        elif isinstance(value, float) and path.split(" > ")[-1] in ("accuracy", "ece", "nll", "loss", "temperature"):
            numbers[path] = round(value, 6)

    for run in json.loads((folder / "results.json").read_text())["runs"]:
        gather(run["method"], run | {"validation": run["validation"][0]})
    return {"folder": folder.name, "numbers": numbers}
