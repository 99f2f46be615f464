"""A package's `__init__` is its border. The order of the packages is checked by `lint-imports`."""

import ast

import pytest

from tests.helpers import ROOT

LIBRARY = ROOT / "fgr_accel"


def imported_names(source):
    """The dotted name of all that `source` imports from the library, split into its parts."""
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Use absolute imports."
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        yield from (name.split(".") for name in names if name.startswith("fgr_accel."))


def crossings(source, package):
    """The imports of a file in `package` that go behind another package's `__init__`."""
    return [
        ".".join(parts)
        for parts in imported_names(source)
        if parts[1] not in (package, "_core") and (len(parts) > 3 or (len(parts) == 3 and parts[2].startswith("_")))
    ]


def released(module):
    path = LIBRARY.joinpath(*module[1:], "__init__.py")
    for node in ast.parse(path.read_text(encoding="utf-8")).body if path.exists() else []:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return ast.literal_eval(node.value)
    return []


@pytest.mark.parametrize(
    ("source", "allowed"),
    [
        ("from fgr_accel.hub import Calibrated", True),
        ("from fgr_accel._core.files import atomic", True),
        ("from fgr_accel.cli._demo import register", True),
        ("from fgr_accel.hub._save import save_calibrated", False),
        ("from fgr_accel.hub import _save", False),
        ("def f():\n    import fgr_accel.hub._save", False),
    ],
)
def test_the_check_finds_each_form_of_import(source, allowed):
    assert (not crossings(source, "cli")) == allowed


def test_no_import_goes_behind_a_border():
    found = {
        str(path.relative_to(ROOT)): names
        for path in LIBRARY.rglob("*.py")
        if (names := crossings(path.read_text(encoding="utf-8"), path.relative_to(LIBRARY).parts[0]))
    }
    assert not found


@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/*.py")), ids=lambda path: path.name)
def test_recipes_import_released_names_alone(path):
    for *module, name in imported_names(path.read_text(encoding="utf-8")):
        public_module = module == ["fgr_accel"] and not name.startswith("_")
        assert public_module or name in released(module), name
