"""Reads the checkpoints that timm's train.py writes."""

import argparse
import dataclasses
import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError


@dataclasses.dataclass
class TrainedModel:
    model: Any
    preprocessing: Any
    class_map: str | None = None  # the file that numbered the classes in training, if one did


def load_timm_file(path: Path, architecture: str | None, ema: bool) -> TrainedModel:
    """A checkpoint of timm's train.py, built and preprocessed by the arguments that it stores, or bare weights."""
    import timm.data

    import fgr_accel.networks  # noqa: F401

    try:
        if path.suffix == ".safetensors":
            stored = timm.models.load_state_dict(str(path))
        else:
            with torch.serialization.safe_globals([argparse.Namespace]):
                stored = torch.load(path, map_location="cpu", weights_only=True)
    except (EOFError, LookupError, RuntimeError, SafetensorError, pickle.UnpicklingError):
        raise ValueError(
            f"{path} is cut off, or holds more than weights and is not unpickled. Save its state_dict."
        ) from None
    if not isinstance(stored, dict):
        raise ValueError(f"{path} holds no state_dict. Give a checkpoint of timm's train.py, or a model's weights.")
    given = vars(stored["args"]) if isinstance(stored.get("args"), argparse.Namespace) else {}
    name = architecture or given.get("model") or stored.get("arch")
    if not name:
        raise ValueError(f"{path} does not name its architecture. Give it with --model.")
    weights = (stored.get("state_dict_ema") if ema else None) or stored.get("state_dict", stored)
    weights = timm.models.clean_state_dict(weights)
    options = {
        "num_classes": given.get("num_classes"),
        "global_pool": given.get("gp"),
        **(given.get("model_kwargs") or {}),
    }
    try:
        arguments = timm.models.resolve_model_input_args(name, given, **options)
        heads = arguments["pretrained_cfg"].get("classifier")
        head = weights.get(f"{heads if isinstance(heads, str) else heads[0]}.weight") if heads else None
        model = timm.create_model(**({} if head is None else {"num_classes": len(head)}) | arguments)
        model.load_state_dict(weights)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"The weights in {path} do not fit timm's {name} ({str(error)[:300]}). Check --model."
        ) from None
    return TrainedModel(model.eval(), timm.data.resolve_data_config(given, model=model), given.get("class_map") or None)
