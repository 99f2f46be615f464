"""Version 0.1.0 is released. The JSON records here were made by its code, so they are never made again."""

import json
import shutil
from pathlib import Path

import pytest

from tests.helpers import ROOT
from tests.released import observe

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# Defaults that are spelled differently now, and mean the same in every released call: (callable, parameter) -> repr.
CHANGED_DEFAULTS = {
    ("GradientRectifier", "rho"): "None",  # None is 0.05 with DCTLowPass
}
# Configs that departed from their protocol, and the values that give their released runs again.
CORRECTED_CONFIGS = {
    "tiny_imagenet": {"crop_padding": None},
    **{f"wald_{data}": {"select": "last"} for data in ("camelyon17", "fmow", "civilcomments")},
}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
WIDER_NARGS = {None: ("?", "+", "*"), "?": ("*",), "+": ("*",)}


def record(name):
    return json.loads(Path(__file__).with_name(f"{name}.json").read_text(encoding="utf-8"))


def signature_breaks(name, released, current):
    """The ways in which a call that suits the `released` parameters could fail, or differ, with the `current` ones."""
    breaks = []
    now = {parameter: (position, kind, default) for position, (parameter, kind, default) in enumerate(current)}
    for position, (parameter, kind, default) in enumerate(released):
        if kind.startswith("VAR_"):
            if kind not in [new_kind for _, new_kind, _ in current]:
                breaks.append(f"{name} lost *{parameter}")
            continue
        if parameter not in now:
            breaks.append(f"{name} lost {parameter}")
            continue
        new_position, new_kind, new_default = now[parameter]
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD") or (kind in POSITIONAL and new_position != position):
            breaks.append(f"{name} moved {parameter}")
        allowed = (default, CHANGED_DEFAULTS.get((name.split(":")[-1], parameter), default))
        if default is not None and new_default not in allowed:
            breaks.append(f"{name} changed the default of {parameter} from {default} to {new_default}")
    known = {parameter for parameter, _, _ in released}
    for parameter, kind, default in current:
        if parameter not in known and default is None and not kind.startswith("VAR_"):
            breaks.append(f"{name} requires the new {parameter}")
    return breaks


@pytest.mark.parametrize(
    ("function", "compatible"),
    [
        (lambda a, b=1, c=2, *, d=3: 0, True),
        (lambda a=0, b=1: 0, True),
        (lambda a: 0, False),
        (lambda x, b=1: 0, False),
        (lambda a, c=2, b=1: 0, False),
        (lambda a, *, b=1: 0, False),
        (lambda a, b=2: 0, False),
        (lambda a, b=1, *, c: 0, False),
    ],
)
def test_the_signature_check_tells_additions_from_breaks(function, compatible):
    breaks = signature_breaks("f", observe.parameters(lambda a, b=1: 0), observe.parameters(function))
    assert (not breaks) == compatible


def test_names_and_signatures():
    breaks = []
    for name, released in record("signatures").items():
        module, path = name.split(":")
        found = observe.find(name)
        assert path.split(".")[0] in observe.find(f"{module}:__all__")
        if isinstance(released, list):
            breaks += signature_breaks(name, released, observe.parameters(found))
        elif isinstance(released, dict):
            assert list(found) == released["value"]
    assert not breaks


@pytest.mark.parametrize("command", record("flags"))
def test_flags(command):
    released, current = record("flags")[command], observe.flags(command)
    assert set(released) <= set(current)
    for name, new in current.items():
        if name not in released:
            assert not new["required"], name
            continue
        old = released[name]
        assert old["required"] or (new["default"], new["required"]) == (old["default"], False), name
        assert new["nargs"] in (old["nargs"], *WIDER_NARGS.get(old["nargs"], ())), name
        if new["choices"] is not None:
            assert old["choices"] is not None, name
            assert set(old["choices"]) <= set(new["choices"]), name


@pytest.mark.parametrize("config", record("hashes")["configs"])
def test_run_hashes(config):
    released = record("hashes")["configs"][config]
    assert {
        scale: observe.run_hashes(config, scale, CORRECTED_CONFIGS.get(config, {})) for scale in released
    } == released


def test_a_sweep_names_its_folders_as_before(tmp_path):
    assert observe.sweep_folders(tmp_path) == record("hashes")["sweep"]


def assert_same_results(current, released):
    """Another CPU rounds differently, which can move an image to another class or bin."""
    assert current["folder"] == released["folder"]
    for path, value in released["numbers"].items():
        tolerance = {"abs": 0.02} if path.endswith(("accuracy", "ece")) else {"rel": 0.005}
        if path.endswith("temperature") or "shift_aware" in path:  # fitted values amplify the rounding
            tolerance = {"abs": 0.03, "rel": 0.03}
        assert current["numbers"][path] == pytest.approx(value, **tolerance), path


@pytest.mark.parametrize("name", observe.SMOKE_RUNS)
def test_smoke_results(name, tmp_path):
    assert_same_results(observe.results(observe.SMOKE_RUNS[name], tmp_path), record("results")[name])


def test_an_unfinished_run_resumes(tmp_path):
    shutil.copytree(ROOT / "tests" / "formats" / "unfinished-run-1", tmp_path / "run")
    (log,) = tmp_path.glob("run/*/*/log.json")
    before = json.loads(log.read_text())["epochs"]
    assert_same_results(observe.results(observe.UNFINISHED, tmp_path), record("results")["uninterrupted"])
    after = json.loads(log.read_text())["epochs"]
    assert (len(before), len(after)) == (2, 3)
    assert after[:2] == before  # their times too, so they were not trained again
