"""Finds a user's own class or function by a name such as "my_package:MyCalibrator".

Only names that the user gives are imported. A name that was read from a stored file must never be passed here.
"""

import hashlib
import importlib
import inspect
import os
import sys
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

# Classes from these packages are the usual base classes. They are not part of the user's source.
_LIBRARIES = ("builtins", "torch", "fgr_accel")


def is_plugin_name(name: str) -> bool:
    """Whether `name` has the form "module:Name", and so is not the name of a built-in method."""
    return ":" in name


def load_plugin(name: str) -> Any:
    """Import the object that "module:Name" stands for.

    The module may be installed, or lie in the current directory. An installed module takes precedence.

    Raises:
        ValueError: if the name is malformed, or the module or the object cannot be found.
    """
    module_name, _, attribute = name.partition(":")
    if not all(part.isidentifier() for part in [*module_name.split("."), *attribute.split(".")]):
        raise ValueError(f"{name!r} must have the form my_package.my_module:MyClass, with no file path.")
    module = import_module(module_name)
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise ValueError(f"The module {module_name!r} has no {attribute!r}. Check the spelling of {name!r}.") from None


def source_digest(name: str) -> str:
    """A SHA-256 of the source behind "module:Name", so that a change to it can be told from a repeated run.

    It covers the whole of the named module, and of the modules that define the object and its base classes. Other
    modules that these import are not covered. It does not depend on where the files are.
    """
    found = load_plugin(name)
    definitions = inspect.getmro(found) if inspect.isclass(found) else [found]
    defining = {getattr(definition, "__module__", None) or "builtins" for definition in definitions}
    modules = {name.partition(":")[0]} | {module for module in defining if module.split(".")[0] not in _LIBRARIES}
    digest = hashlib.sha256()
    for module in sorted(modules):
        path = getattr(sys.modules.get(module), "__file__", None)
        if path is not None:
            digest.update(Path(path).read_bytes())
    return digest.hexdigest()


def import_module(module_name: str) -> ModuleType:
    """Import a module that is installed or lies in the current directory, or raise a ValueError."""
    if not all(part.isidentifier() for part in module_name.split(".")) or module_name.endswith(".py"):
        raise ValueError(f"{module_name!r} must be a module's name, such as my_package.my_module, and not a file.")
    # Unlike `python -m`, an installed command does not look in the current directory.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    importlib.invalidate_caches()
    try:
        return importlib.import_module(module_name)
    except (ImportError, SyntaxError) as error:
        raise ValueError(
            f"The module {module_name!r} cannot be imported: {error}. It must be installed, or lie in the current "
            "directory."
        ) from error
