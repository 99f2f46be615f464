"""Reads a single file: a checkpoint of timm's train.py, or bare weights."""

import argparse
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fgr_accel._core.files import read_tensors
from fgr_accel._core.tasks import mark_multilabel
from fgr_accel.data._preprocessing import Preprocessing
from fgr_accel.hub._checkpoint import Checkpoint
from fgr_accel.hub._model_libraries import class_names, preprocessing_of

_EMA_KEYS = ("state_dict_ema", "model_ema")
_WEIGHT_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net", "weights")
# What data-parallel wrappers, torch.compile and training frameworks put before every name.
_PREFIXES = ("module.", "_orig_mod.", "model.", "net.")


class UnnamedArchitectureError(ValueError):
    """A file holds weights, but does not say of which model."""


def load_weights_file(
    path: Path,
    model: str | nn.Module | None,
    *,
    model_args: Mapping[str, Any],
    image_size: int | None,
    ema: bool,
    named: bool,
) -> Checkpoint:
    """`named` says that the caller has the class names. The other arguments are those of `load_checkpoint`."""
    stored = _read(path)
    weights = _weights_in(stored, ema, path)
    if isinstance(model, nn.Module):
        load_weights(model, weights, path)
        return Checkpoint(model.eval(), preprocessing_of(model), class_names(model))

    import timm.data

    arguments = stored.get("args")
    if isinstance(arguments, argparse.Namespace):
        arguments = vars(arguments)
    arguments = dict(arguments) if isinstance(arguments, dict) else {}
    if isinstance(arguments.get("input_size"), int):  # as in DeiT's script and those derived from it
        arguments["img_size"] = arguments.pop("input_size")
    architecture = model or arguments.get("model") or stored.get("arch")
    if not isinstance(architecture, str):
        raise UnnamedArchitectureError(f"{path} does not name its architecture. Give it with --model.")
    if arguments.get("class_map") and not named:
        raise ValueError(f"The model was trained with the class map {arguments['class_map']}. Give that as --labels.")
    if image_size is not None:
        arguments |= {"img_size": image_size, "input_size": None}
    built = _build(architecture, arguments, model_args, _without_prefixes(weights), path)
    if arguments.get("task") == "multilabel":  # train.py's --task, from timm 1.0.32 on
        mark_multilabel(built)
    preprocessing = Preprocessing(timm.data.resolve_input_data_config(built, arguments))
    data = arguments.get("data_dir") or arguments.get("data")
    return Checkpoint(
        built,
        preprocessing,
        class_names(built),
        folder_order="natural",
        training_data=Path(str(data)).name if data else None,
    )


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], path: Path) -> None:
    if weights.keys() != module.state_dict().keys():
        weights = _without_prefixes(weights)
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise ValueError(
            f"The weights in {path} do not fit this {type(module).__name__} ({str(error)[:300]}). Build it as it was."
        ) from None


def _read(path: Path) -> Any:
    if path.suffix == ".safetensors":
        return read_tensors(path)[0]
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (EOFError, LookupError, RuntimeError, pickle.UnpicklingError):
        raise ValueError(
            f"{path} is cut off, or holds more than weights and is not unpickled. Save its state_dict."
        ) from None


def _weights_in(stored: Any, ema: bool, path: Path) -> Mapping[str, Tensor]:
    if isinstance(stored, dict):
        keys = (*_EMA_KEYS, *_WEIGHT_KEYS) if ema else _WEIGHT_KEYS
        for candidate in (*(stored.get(key) for key in keys), stored):
            if isinstance(candidate, dict) and any(isinstance(value, Tensor) for value in candidate.values()):
                return candidate
    raise ValueError(f"{path} holds no state_dict, neither alone nor under any of {_WEIGHT_KEYS}.")


def _without_prefixes(weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    for prefix in _PREFIXES:
        if all(name.startswith(prefix) for name in weights):
            return _without_prefixes({name.removeprefix(prefix): tensor for name, tensor in weights.items()})
    return weights


def _build(
    architecture: str,
    arguments: Mapping[str, Any],
    model_args: Mapping[str, Any],
    weights: Mapping[str, Tensor],
    path: Path,
) -> nn.Module:
    import timm

    import fgr_accel.networks  # noqa: F401

    options = {"num_classes": arguments.get("num_classes"), "global_pool": arguments.get("gp")}
    options |= {**(arguments.get("model_kwargs") or {}), **model_args}
    try:
        resolved = timm.models.resolve_model_input_args(architecture, arguments, **options)
        config = resolved["pretrained_cfg"]
        head, stem = (_weight_of(config.get(key), weights) for key in ("classifier", "first_conv"))
        if head is not None:
            resolved.setdefault("num_classes", len(head))
        if stem is not None and stem.ndim == 4 and stem.shape[1] in (1, 4):
            resolved.setdefault("in_chans", stem.shape[1])
        model = timm.create_model(**resolved)
        model.load_state_dict(timm.models.clean_state_dict(weights))
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"The weights in {path} do not fit timm's {architecture} ({str(error)[:300]}). Check --model."
        ) from None
    return model.eval()


def _weight_of(layers: Any, weights: Mapping[str, Tensor]) -> Tensor | None:
    """timm's config names one layer, several, or none."""
    if not layers:
        return None
    return weights.get(f"{layers if isinstance(layers, str) else layers[0]}.weight")
