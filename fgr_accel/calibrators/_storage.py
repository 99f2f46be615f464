"""The calibrator file: safetensors, with a description in its header. Reading it imports nothing that it names."""

import importlib
import inspect
import json
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from fgr_accel._core.files import StrPath, read_stamped, write_tensors
from fgr_accel._core.torch_private import KeepsDtypes

FILE_NAME = "calibrator.safetensors"
_CLASSES: dict[str, type["Storable"]] = {}
# A built-in kind that needs a package above this one, and is therefore imported only once a file names it.
_MODULE_OF_KIND = {"changed_images": "fgr_accel.reference._changed"}
_JSON_KEYS = ("settings", "parts", "arguments", "class_names")
_BUILD_ERRORS = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class _UnknownKind(Exception):
    """A file names a class that has not been imported."""


class Storable(KeepsDtypes):
    """The part of a `Calibrator` that its file describes. Files of a subclass's `kind` load as that subclass."""

    kind: ClassVar[str]
    class_names: list[str] | None = None
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        super().__init_subclass__()
        cls.kind = kind or f"{cls.__module__}:{cls.__qualname__}"
        known = _CLASSES.get(cls.kind, cls)  # a class may be defined again, as happens in a notebook
        if known.__qualname__ != cls.__qualname__ or _is_built_in(known) != _is_built_in(cls):
            raise TypeError(f"The kind {cls.kind!r} belongs to {known.__name__}. Give {cls.__name__} another, or none.")
        _CLASSES[cls.kind] = cls

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        calibrator = super().__new__(cls)
        calibrator._arguments = args, kwargs  # so that a subclass can be saved without listing them
        return calibrator

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.settings = settings
        self.num_classes: int | None = None
        self.weights_digest: str | None = None

    def _trial(self) -> Tensor:
        """The output on fixed logits, which tests a file: every fitted value must be in place for it."""
        raise NotImplementedError


def save_calibrator(calibrator: Storable, path: StrPath) -> None:
    """Write the file. A user's class is first rebuilt from what would be written, to see that nothing is lost."""
    header = {
        key: value if isinstance(value, str) else json.dumps(value, default=_as_list)
        for key, value in _describe(calibrator).items()
    }
    tensors = {name: tensor.cpu() for name, tensor in calibrator.state_dict().items()}
    if not _is_built_in(type(calibrator)) or not all(_is_built_in(type(part)) for part in _parts(calibrator).values()):
        _check_round_trip(calibrator, header, tensors)
    write_tensors(path, "calibrator", tensors, header)


def read_calibrator(path: StrPath) -> Storable:
    """Rebuild the calibrator in a file or a checkpoint folder, and check that it runs."""
    path = Path(path, FILE_NAME) if Path(path).is_dir() else Path(path)
    if not path.is_file():
        raise FileNotFoundError(f"There is no calibrator at {path}. Fit one with `fgr-accel calibrate`.")
    tensors, header = read_stamped(path, "calibrator")
    try:
        calibrator = _restore(header, tensors)
        if not all(tensor.isfinite().all() for tensor in [*tensors.values(), calibrator._trial()]):
            raise ValueError("its values are not finite")
    except _UnknownKind as error:
        raise ValueError(
            f"{path} holds a calibrator of the unknown kind {error.args[0]!r}. If that is a class of your own, import "
            "its module before loading, or give the command --import MODULE. Otherwise upgrade fgr-accel."
        ) from None
    except _BUILD_ERRORS as error:
        raise ValueError(
            f"{path} is damaged, or a newer version of {header.get('kind')!r} wrote it ({error}). Upgrade, or fit it "
            "again."
        ) from None
    return calibrator


def _is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("fgr_accel.")


def _parts(calibrator: Storable) -> dict[str, Any]:
    return {name: part for name, part in calibrator.named_children() if type(part) in _CLASSES.values()}


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise ValueError(
            f"A calibrator's arguments are saved as JSON, which cannot hold a {type(value).__name__}. Use numbers, "
            "strings and lists."
        )
    return value.tolist()


def _describe(calibrator: Storable) -> dict[str, Any]:
    parts = _parts(calibrator)
    description: dict[str, Any] = {
        "kind": calibrator.kind,
        "num_classes": calibrator.num_classes,
        "settings": calibrator.settings,
        "parts": {name: _describe(part) for name, part in parts.items()},
        "weights": calibrator.weights_digest or "",
    }
    if calibrator.class_names is not None:
        description["class_names"] = calibrator.class_names
    if not _is_built_in(type(calibrator)):
        # The settings of a user's class may be those of its parent, which its own constructor need not accept.
        description["arguments"] = _named_arguments(calibrator, parts)
    return description


def _named_arguments(calibrator: Storable, parts: dict[str, Any]) -> dict[str, Any]:
    """The constructor's arguments by name. A wrapped calibrator is given as {"calibrator_part": its attribute}."""
    args, kwargs = calibrator._arguments
    names = list(inspect.signature(type(calibrator).__init__).parameters)[1:]
    arguments = dict(zip(names, args, strict=False)) | kwargs
    part_names = {id(part): name for name, part in parts.items()}
    return {
        name: {"calibrator_part": part_names[id(value)]} if id(value) in part_names else value
        for name, value in arguments.items()
    }


def _restore(header: dict[str, str], tensors: dict[str, Tensor]) -> Storable:
    calibrator = _build(header | {key: json.loads(header[key]) for key in _JSON_KEYS if key in header})
    for name, mapped in tensors.items():
        tensor = mapped.clone()  # safetensors maps the file into memory, so a later write to it would show
        owner_name, _, leaf = name.rpartition(".")
        owner = calibrator.get_submodule(owner_name)
        if isinstance(getattr(owner, leaf, None), nn.Parameter):
            setattr(owner, leaf, nn.Parameter(tensor, requires_grad=False))
        else:
            owner.register_buffer(leaf, tensor)
    return calibrator


def _build(description: dict[str, Any]) -> Storable:
    if description["kind"] in _MODULE_OF_KIND:
        importlib.import_module(_MODULE_OF_KIND[description["kind"]])
    if description["kind"] not in _CLASSES:
        raise _UnknownKind(description["kind"])
    cls, settings = _CLASSES[description["kind"]], description.get("settings", {})
    parts = {name: _build(part) for name, part in description.get("parts", {}).items()}
    if "arguments" in description:
        calibrator = cls(**{name: _argument(value, parts) for name, value in description["arguments"].items()})
        calibrator.settings = settings
        for name, part in parts.items():
            setattr(calibrator, name, part)
    else:
        calibrator = cls(**parts, **settings)
    calibrator.num_classes = int(description["num_classes"])
    calibrator.weights_digest = description.get("weights") or None
    if "class_names" in description:
        calibrator.class_names = [str(name) for name in description["class_names"]]
    return calibrator


def _argument(value: Any, parts: dict[str, Storable]) -> Any:
    if isinstance(value, dict) and "calibrator_part" in value:
        return parts[value["calibrator_part"]]
    return value


def _check_round_trip(calibrator: Storable, header: dict[str, str], tensors: dict[str, Tensor]) -> None:
    try:
        restored = _restore(header, tensors)._trial()
        if not torch.allclose(restored, calibrator._trial().cpu(), atol=1e-5):
            raise ValueError("its output would differ")
    except _BUILD_ERRORS as error:
        raise ValueError(
            f"{calibrator.kind} was not saved, because it would not load as it is ({error}). Return every fitted "
            "value from fit_values, and give the constructor only numbers, strings and lists."
        ) from error
