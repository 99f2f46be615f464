"""The recipes use public names alone. The order of the packages is checked by `lint-imports`."""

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


def released(module):
    path = LIBRARY.joinpath(*module[1:], "__init__.py")
    for node in ast.parse(path.read_text(encoding="utf-8")).body if path.exists() else []:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return ast.literal_eval(node.value)
    return []


@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/*.py")), ids=lambda path: path.name)
def test_recipes_import_released_names_alone(path):
    for *module, name in imported_names(path.read_text(encoding="utf-8")):
        public_module = module == ["fgr_accel"] and not name.startswith("_")
        assert public_module or name in released(module), name
