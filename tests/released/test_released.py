"""Every name, argument and flag that the last release documented still exists. Additions need no change here."""

import argparse
import dataclasses
import functools
import importlib
import inspect
import json
import runpy
from pathlib import Path
from unittest import mock

import pytest

from fgr_accel.cli import main
from tests.helpers import ROOT

DOCUMENTED = json.loads(Path(__file__).with_name("documented.json").read_text(encoding="utf-8"))


class ParserFound(BaseException):
    pass


def flags_of(command):
    """The flags of `fgr-accel NAME` or of a recipe, taken at the moment when it would read its arguments."""

    def stop(parser, *_, **__):
        raise ParserFound(parser)

    script = functools.partial(runpy.run_path, str(ROOT / "recipes" / command), run_name="__main__")
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop), pytest.raises(ParserFound) as found:
        script() if command.endswith(".py") else main([*command.split()[1:], "--help"])
    (parser,) = found.value.args
    for name in command.split()[1:]:
        (commands,) = (action for action in parser._actions if action.nargs == argparse.PARSER)
        parser = commands.choices[name]
    return {flag for action in parser._actions for flag in action.option_strings}


def test_names_and_arguments():
    lost = []
    for name, arguments in DOCUMENTED["names"].items():
        module_name, path = name.split(":")
        module, (owner, *member) = importlib.import_module(module_name), path.split(".")
        found = getattr(module, owner) if owner in module.__all__ else None
        if found is None or not all(hasattr(found, attribute) for attribute in member):
            lost.append(name)
        elif arguments:
            parameters = [*inspect.signature(functools.reduce(getattr, member, found)).parameters]
            if dataclasses.is_dataclass(found) and not member:  # a result's field may become a property
                parameters += dir(found)
            lost += [f"{name}({argument}=)" for argument in arguments.split() if argument not in parameters]
    assert lost == []


@pytest.mark.parametrize("command", DOCUMENTED["flags"])
def test_flags(command):
    assert set(DOCUMENTED["flags"][command].split()) - flags_of(command) == set()
