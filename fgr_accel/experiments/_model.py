"""Builds the model that a config names, from timm or transformers, and describes its preprocessing."""

import difflib
import json
from pathlib import Path
from typing import Any

import timm.data
from torch import nn

import fgr_accel.networks  # noqa: F401
from fgr_accel._core.models import find_head
from fgr_accel.experiments._config import Config
from fgr_accel.hub import CONFIG, PROCESSOR, WEIGHTS, is_transformers, load_checkpoint, preprocessing_of

TRANSFORMERS = "transformers:"


def build_model(config: Config, classes: int) -> nn.Module:
    """A fresh model, drawn from the global generator. A checkpoint keeps its own head."""
    folder = checkpoint_folder(config)
    if folder is not None and "model_type" in json.loads((folder / CONFIG).read_bytes()):
        model = load_checkpoint(folder).model
    elif config.model.startswith(TRANSFORMERS) and config.checkpoint is None:
        model = _from_transformers(config, classes)
    else:
        model = _from_timm(config, classes, folder)
    if config.freeze_backbone:
        model.requires_grad_(False)
        for head in find_head(model):
            head.requires_grad_(True)
    return model


def checkpoint_folder(config: Config) -> Path | None:
    """None if there is no checkpoint, or if it is a bare file of weights."""
    if config.checkpoint is None:
        return None
    path = Path(config.checkpoint).expanduser()
    folders = (path, path / "checkpoint", *([path.parent] if path.name == WEIGHTS else []))
    folder = next((folder for folder in folders if (folder / CONFIG).is_file()), None)
    if folder is None and not path.is_file():
        raise ValueError(
            f"The checkpoint {path} is neither a file of weights nor a folder with a config.json. A run has one in "
            "METHOD-seedN/ unless save_checkpoint was off."
        )
    return folder


def _from_timm(config: Config, classes: int, folder: Path | None) -> nn.Module:
    name, arguments = config.model, {"num_classes": classes, "pretrained": config.pretrained}
    if folder is not None:
        name, arguments = f"local-dir:{folder}", {"pretrained": True}
    if ":" not in name and not timm.is_model(name):
        near = difflib.get_close_matches(name, timm.list_models(), n=3)
        raise ValueError(
            f"timm has no model {name!r}. Similar names: {near}. For a Hub id, write hf-hub:owner/name or "
            f"{TRANSFORMERS}owner/name."
        )
    try:
        size = {"img_size": config.image_size}
        model = timm.create_model(**timm.models.resolve_model_input_args(name, size, **arguments | config.model_args))
        if config.checkpoint is not None and folder is None:
            timm.models.load_checkpoint(model, str(Path(config.checkpoint).expanduser()))
    except (RuntimeError, TypeError) as error:
        raise _cannot_build(name, classes, error) from None
    return model


def _from_transformers(config: Config, classes: int) -> nn.Module:
    from transformers import AutoConfig, AutoModelForImageClassification as Auto

    name = config.model.removeprefix(TRANSFORMERS)
    try:
        shape = AutoConfig.from_pretrained(name, trust_remote_code=False, **config.model_args)
        shape.id2label = {index: f"LABEL_{index}" for index in range(classes)}
        shape.label2id = {label: index for index, label in shape.id2label.items()}
        if not config.pretrained:
            return Auto.from_config(shape, trust_remote_code=False)
        options = {"use_safetensors": True, "trust_remote_code": False, "ignore_mismatched_sizes": True}
        return Auto.from_pretrained(name, config=shape, dtype="float32", **options)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise _cannot_build(name, classes, error) from None


def _cannot_build(name: str, classes: int, error: Exception) -> ValueError:
    cause = " ".join(str(error).split())[:400]
    return ValueError(
        f"Cannot build {name} for {classes} classes: {cause} Check --model, --model-args and --checkpoint."
    )


def describe_preprocessing(model: Any, config: Config) -> dict[str, Any]:
    """timm's data config, for a model of either library."""
    asked: dict[str, Any] = {"img_size": config.image_size}
    if config.squash:
        asked |= {"crop_pct": 1.0, "crop_mode": "squash"}
    elif not (config.pretrained or config.checkpoint):
        asked["crop_pct"] = 1.0
    if config.crop_pct is not None:
        asked["crop_pct"] = config.crop_pct
    if config.mean is not None:
        asked |= {"mean": config.mean, "std": config.std}
    if not is_transformers(model):
        return timm.data.resolve_data_config(asked, model=model)
    preprocessing = preprocessing_of(model)
    if preprocessing is None:
        raise ValueError(f"{model.name_or_path} has no {PROCESSOR}. Save the image processor into it.")
    return timm.data.resolve_data_config(asked, pretrained_cfg=preprocessing.data_config)


def stored_preprocessing(model: Any, data_config: dict[str, Any]) -> Any:
    """`data_config` in the form that the model's own library saves."""
    if not is_transformers(model):
        return data_config
    from transformers import BitImageProcessor

    side = data_config["input_size"][-1]
    resized = int(side / data_config["crop_pct"])
    return BitImageProcessor(
        size={"height": resized, "width": resized}
        if data_config["crop_mode"] == "squash"
        else {"shortest_edge": resized},
        crop_size={"height": side, "width": side},
        resample=2 if data_config["interpolation"] == "bilinear" else 3,
        image_mean=list(data_config["mean"]),
        image_std=list(data_config["std"]),
    )
