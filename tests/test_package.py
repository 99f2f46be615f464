import doctest
import importlib
import inspect
import re
from typing import NoReturn

import pytest
import torch

from tests.helpers import ROOT, python

PACKAGES = ["training", "losses", "metrics", "calibrators", "data", "hub", "predictions", "report", "experiments"]
PACKAGES += ["decisions", "deployment", "workflow"]
MODULES = [importlib.import_module(name) for name in ("fgr_accel", *(f"fgr_accel.{name}" for name in PACKAGES))]
PUBLIC = {name: getattr(module, name) for module in MODULES for name in module.__all__}
CALLABLES = {name: value for name, value in PUBLIC.items() if callable(value)}
EXAMPLES = {
    test.name: test
    for name, value in CALLABLES.items()
    for test in doctest.DocTestFinder().find(value, name)
    if test.examples
}


def test_import_loads_no_heavy_library():
    imports = (
        "import sys, fgr_accel, fgr_accel.metrics, fgr_accel.deployment, fgr_accel.cli._inputs; print(*sys.modules)"
    )
    heavy = {
        "timm",
        "transformers",
        "datasets",
        "evaluate",
        "matplotlib",
        "accelerate",
        "scipy",
        "torch._dynamo",
        "pandas",
    }
    assert not heavy & set(python("-c", imports).split())


def test_the_api_page_lists_every_public_package():
    listed = re.findall(r"^::: fgr_accel\.(\w+)", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert set(PACKAGES) <= set(listed)


def functions_of(name, value):
    """A function, or a class's constructor and public methods: each one's name, itself, and its docstring."""
    if not inspect.isclass(value):
        yield name, value, inspect.getdoc(value)
        return
    if inspect.isfunction(value.__init__) and value.__init__.__module__.startswith("fgr_accel"):
        yield name, value.__init__, "\n".join(filter(None, (base.__doc__ for base in value.__mro__)))
    for method_name, method in inspect.getmembers(value, inspect.isroutine):
        ours = (getattr(method, "__module__", None) or "").startswith("fgr_accel")
        if ours and not method_name.startswith("_") and method_name != "extra_repr":
            yield f"{name}.{method_name}", method, inspect.getdoc(method)


@pytest.mark.parametrize("name", CALLABLES)
def test_docstrings_describe_every_argument_and_the_result(name):
    assert inspect.getdoc(CALLABLES[name])
    missing = []
    for title, function, text in functions_of(name, CALLABLES[name]):
        signature, text = inspect.signature(function), text or ""
        if signature.return_annotation is NoReturn:  # an inherited method that this class refuses
            continue
        for argument in signature.parameters.keys() - {"self", "cls"}:
            if not re.search(rf"^\s*(\w+, )*\**{argument}(, \w+)*:", text, re.MULTILINE):
                missing.append(f"{title}: {argument}")
        if signature.return_annotation not in (None, "None") and not re.search("Returns:|Yields:", text):
            missing.append(f"{title}: Returns")
    assert missing == []


def test_the_most_used_names_have_an_example():
    assert len({name.split(".")[0] for name in EXAMPLES}) >= 25


@pytest.mark.parametrize("name", EXAMPLES)
def test_docstring_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    EXAMPLES[name].globs["torch"] = torch
    assert (
        not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
        .run(EXAMPLES[name])
        .failed
    )
