"""Reads a single file: a checkpoint of timm's train.py, or bare weights."""

import argparse
import math
import pickle
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fgr_accel._core.classes import Order
from fgr_accel._core.files import could_be_hub_id, read_tensors
from fgr_accel._core.tasks import mark_multilabel
from fgr_accel.data._preprocessing import Preprocessing
from fgr_accel.hub._checkpoint import Checkpoint
from fgr_accel.hub._model_libraries import class_names, preprocessing_of, resize_head

_EMA_KEYS = ("state_dict_ema", "model_ema")
_WEIGHT_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net", "weights")
# What data-parallel wrappers, torch.compile and training frameworks put before every name.
_PREFIXES = ("module.", "_orig_mod.", "model.", "net.")
NO_HEAD = "is a backbone without a classifier. Train one with recipes/train_fgr.py --pretrained --freeze-backbone."
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_IMAGENET = re.compile(r"(image_?net|ilsvrc|in)([-_]?(1k|1000|2012|12|wds|data))*", re.IGNORECASE)
# How train.py's --dataset numbers class folders. Its other readers take the numbers from the data.
_FOLDER_ORDERS: dict[str, Order] = {"": "natural", "folder": "natural", "torch/folder": "text"}
# An average has caught up when less than this part of it is still the weights that training began with.
_MOST_LAG = 0.02
# Where the file does not count its steps: how far its last layer may be from the trained one, relative to its norm.
_MOST_DISTANCE = 0.15


class UnnamedArchitectureError(ValueError):
    """A file holds weights, but does not say of which model."""


def load_weights_file(
    path: Path,
    model: str | nn.Module | None,
    model_args: Mapping[str, Any],
    *,
    image_size: int | None,
    ema: bool | None,
    labels: Sequence[str] | None,
) -> Checkpoint:
    """The arguments are those of `load_checkpoint`."""
    stored = _read(path)
    weights = _weights_in(stored, ema, path)
    if isinstance(model, nn.Module):
        load_weights(model, weights, path)
        return Checkpoint(model.eval(), preprocessing_of(model), class_names(model))

    import timm.data

    arguments = _arguments_in(stored)
    architecture = model or arguments.get("model") or stored.get("arch")
    if not isinstance(architecture, str):
        raise UnnamedArchitectureError(f"{path} does not name its architecture. Give it with --model.")
    if arguments.get("class_map") and labels is None:
        raise ValueError(f"The model was trained with the class map {arguments['class_map']}. Give that as --labels.")
    if image_size is not None:
        arguments |= {"img_size": image_size, "input_size": None}
    built = _build(architecture, arguments, model_args, _without_prefixes(weights), path)
    # Without --num-classes, train.py keeps the default head, and trains its first outputs on the class folders.
    if arguments and labels is not None and 1 < len(labels) < built.num_classes == built.pretrained_cfg["num_classes"]:
        resize_head(built, labels)
    if arguments.get("task") == "multilabel":  # train.py's --task, from timm 1.0.32 on
        mark_multilabel(built)
    preprocessing = Preprocessing(timm.data.resolve_input_data_config(built, arguments))
    _refuse_what_cannot_be_rebuilt(built, arguments, preprocessing.channels, path)

    is_of_train_py = bool(arguments) and ("arch" in stored or "state_dict" in stored)
    if not is_of_train_py:  # there, an argument that is not set stands for the architecture's default
        has_size = arguments.get("img_size") or arguments.get("input_size") or built.pretrained_cfg["fixed_input_size"]
        stated = arguments | {"image_size": has_size}
        preprocessing.assumed = [key for key in ("image_size", "mean", "std", "crop_pct") if not stated.get(key)]
    data = Path(str(arguments.get("data_dir") or arguments.get("data") or arguments.get("data_path") or "")).name
    reader = str(arguments.get("dataset") or "")
    names = class_names(built)
    if names is not None and not any(map(_IMAGENET.fullmatch, (data, reader.rpartition("/")[2]))):
        # timm takes any 1,000 outputs for ImageNet's, also in a saved copy, unless they have other names.
        built.pretrained_cfg["label_names"], names = list(labels or map(str, range(built.num_classes))), None
    order = _FOLDER_ORDERS.get(reader, "text") if is_of_train_py else "unknown"
    return Checkpoint(built, preprocessing, names, folder_order=order, training_data=data or None)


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


def _arguments_in(stored: Mapping[str, Any]) -> dict[str, Any]:
    arguments = stored.get("args")
    if isinstance(arguments, argparse.Namespace):
        arguments = vars(arguments)
    arguments = dict(arguments) if isinstance(arguments, dict) else {}
    if isinstance(arguments.get("input_size"), int):  # as in DeiT's script and those derived from it
        arguments["img_size"] = arguments.pop("input_size")
        arguments.setdefault("crop_pct", arguments.get("eval_crop_ratio"))
    return arguments


def _weights_in(stored: Any, ema: bool | None, path: Path) -> Mapping[str, Tensor]:
    """The averaged weights if `ema` asks for them or, where it is None, if they have caught up."""

    def first_state_dict(*candidates: Any) -> Mapping[str, Tensor] | None:
        dicts = (candidate for candidate in candidates if isinstance(candidate, dict))
        return next((found for found in dicts if any(isinstance(value, Tensor) for value in found.values())), None)

    content = stored if isinstance(stored, dict) else {}
    averaged = None if ema is False else first_state_dict(*map(content.get, _EMA_KEYS))
    trained = first_state_dict(*map(content.get, _WEIGHT_KEYS), content)
    if trained and averaged and ema is None and _lags(averaged, trained, content):
        return trained
    if not (weights := averaged or trained):
        raise ValueError(f"{path} holds no state_dict, neither alone nor under any of {_WEIGHT_KEYS}.")
    return weights


def _lags(averaged: Mapping[str, Tensor], trained: Mapping[str, Tensor], stored: Mapping[str, Any]) -> bool:
    """Whether the moving average is still close to where training began, as it is for 20,000 steps by default."""
    arguments, optimizer = _arguments_in(stored), stored.get("optimizer")
    states = optimizer.get("state", {}).values() if isinstance(optimizer, dict) else ()
    steps = max((float(state["step"]) for state in states if "step" in state), default=None)  # SGD does not count them
    if arguments.get("model_ema_warmup"):
        return False
    if steps is not None and (decay := arguments.get("model_ema_decay")):
        return bool(decay**steps > _MOST_LAG)
    layers = ([w for w in side.values() if isinstance(w, Tensor) and w.ndim > 1][-1:] for side in (averaged, trained))
    for own, other in zip(*layers, strict=False):
        if own.shape == other.shape and (distance := (own - other).norm() / other.norm()) > _MOST_DISTANCE:
            warnings.warn(
                f"Took the trained weights, as the averaged ones are {distance:.0%} away from them in the last layer "
                "and may not have caught up. --ema takes those all the same, and --no-ema settles it.",
                stacklevel=5,
            )
            return True
    return False


def _refuse_what_cannot_be_rebuilt(model: nn.Module, arguments: Mapping[str, Any], channels: int, path: Path) -> None:
    from timm.layers import BatchNormAct2d

    mode = arguments.get("input_img_mode")
    activations = [part.act for part in model.modules() if isinstance(part, BatchNormAct2d)]
    if arguments.get("naflex_loader"):
        cause = "--naflex-loader, on patches of images of any shape"
    elif mode and mode != _MODES.get(channels):
        cause = f"--input-img-mode {mode}, and images are read as {_MODES.get(channels)} here"
    elif arguments.get("split_bn") and not all(isinstance(act, nn.Identity) for act in activations):
        cause = "--split-bn, which drops the activations that this architecture has inside its batch norms"
    else:
        return
    raise ValueError(f"{path} was trained with {cause}. In Python, build the model and its batches as in training.")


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
) -> Any:
    import timm

    import fgr_accel.networks  # noqa: F401

    weights = {name: tensor for name, tensor in weights.items() if ".aux_bn." not in name}  # only training uses those
    options = {key: arguments.get(key) for key in ("num_classes", "bn_eps")} | {"global_pool": arguments.get("gp")}
    options |= {**(arguments.get("model_kwargs") or {}), **model_args}
    name = f"hf-hub:{architecture}" if could_be_hub_id(architecture) and ":" not in architecture else architecture
    try:
        resolved = timm.models.resolve_model_input_args(name, arguments, **options)
        config = resolved["pretrained_cfg"]
        heads, stems = (_layers(config.get(key), weights) for key in ("classifier", "first_conv"))
        if config.get("classifier") and not heads and resolved.get("num_classes", 0) == 0:
            raise ValueError(f"{path} has no weights for {config['classifier']}. Unless --model is wrong, it {NO_HEAD}")
        if heads:
            resolved.setdefault("num_classes", len(weights[f"{heads[0]}.weight"]))
        if stems and (stem := weights[f"{stems[0]}.weight"]).ndim == 4 and stem.shape[1] in (1, 4):
            resolved.setdefault("in_chans", stem.shape[1])
        model = timm.create_model(**resolved)
        if "img_size" not in resolved and (side := _side_of_position_embedding(model, weights)):
            model = timm.create_model(**resolved, img_size=side)
            model.pretrained_cfg["input_size"] = (resolved.get("in_chans", 3), side, side)
        model.load_state_dict(timm.models.clean_state_dict(weights))
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"The weights in {path} do not fit timm's {architecture} ({str(error)[:300]}). Check --model and "
            "--image-size."
        ) from None
    return model.eval()


def _layers(names: Any, weights: Mapping[str, Tensor]) -> list[str]:
    """Those of the layers that have weights. timm's config names one layer, several, or none."""
    return [name for name in ([names] if isinstance(names, str) else names or ()) if f"{name}.weight" in weights]


def _side_of_position_embedding(model: Any, weights: Mapping[str, Tensor]) -> int | None:
    """The side of a transformer's square input, if its position embedding is for another one than `model`'s."""
    stored, own = weights.get("pos_embed"), getattr(model, "pos_embed", None)
    if stored is None or not isinstance(own, Tensor) or own.ndim != 3 or stored.shape == own.shape:
        return None
    patches = model.patch_embed.num_patches + stored.shape[1] - own.shape[1]
    return math.isqrt(max(patches, 0)) * model.patch_embed.patch_size[0]
