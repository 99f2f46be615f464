"""Any of the forms in which a step takes a model, and the device that it runs on."""

import os
from dataclasses import replace

import torch
from torch import nn

from fgr_accel._core.files import StrPath
from fgr_accel._core.models import unwrap
from fgr_accel.hub import Calibrated, Checkpoint, load_checkpoint
from fgr_accel.hub._calibrated import served_model
from fgr_accel.hub._checkpoint import record_of
from fgr_accel.hub._model_libraries import base_model, class_names, preprocessing_of

Model = nn.Module | Checkpoint | StrPath


def as_checkpoint(model: Model, device: str | torch.device | None = None) -> Checkpoint:
    """The model with all that is known about it.

    A path or Hub id is loaded onto `device`, which is by default the best one. A module stays where it is, unless a
    device is given.
    """
    if isinstance(model, str | os.PathLike):
        model, device = load_checkpoint(model), device or choose_device(None)
    elif isinstance(model, nn.Module):
        model = _checkpoint_of(model)
    elif not isinstance(model, Checkpoint):
        raise TypeError(f"Give a module, a Checkpoint, a folder or a Hub id as the model; got {type(model).__name__}.")
    if device is not None:
        model.model.to(device)
    return model


def as_calibrated(model: Model, device: str | torch.device | None = None) -> Calibrated:
    """The model as it is served: with its calibrator, or with one that changes nothing."""
    if isinstance(model, nn.Module) and isinstance(inner := unwrap(model), Calibrated):
        return inner if device is None else inner.to(device)
    return served_model(as_checkpoint(model, device))


def _checkpoint_of(module: nn.Module) -> Checkpoint:
    if isinstance(served := unwrap(module), Calibrated):
        module, record = served.model, served._record
    else:  # without its calibrator, it has none of the rules that were fitted for that
        record = replace(record_of(module), accept=None, sets=None)
    inner = base_model(module)
    preprocessing, labels = preprocessing_of(inner, record.preprocessing), record.labels or class_names(inner)
    checkpoint = Checkpoint(module, preprocessing, labels, tokenizer=record.tokenizer)
    checkpoint._stored = record
    if isinstance(served, Calibrated):
        checkpoint.calibrator = served.calibrator
    return checkpoint


def choose_device(name: str | None, local_index: int = 0) -> torch.device:
    """The named device, or else the best one. Where no number is given, each process takes a GPU of its own."""
    from accelerate.utils import parse_flag_from_env

    best = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        name = "cpu" if best is None or parse_flag_from_env("ACCELERATE_USE_CPU") else best.type
    kind, has_number, number = name.partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    available = [] if best is None else [f"{best.type}:{index}" for index in range(torch.accelerator.device_count())]
    if available and not has_number:
        number = str(local_index % len(available))
    if f"{kind}:{number}" not in available:
        raise ValueError(f"There is no device {name!r} here. Choose --device from {', '.join(['cpu', *available])}.")
    return torch.device(kind, int(number))
