"""Settles every open setting against the data, and builds the model. All bad input is refused here."""

import difflib
import hashlib
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import timm.data
import timm.optim
import torch
from torch import nn

from fgr_accel._models import evaluating, find_head, weights_digest
from fgr_accel.data._classes import match_classes
from fgr_accel.data._pipeline import Pixels, normalise
from fgr_accel.data._splits import DIGITS, Splits, load_splits
from fgr_accel.experiments._config import METHODS, Config
from fgr_accel.hub._hosts import class_names
from fgr_accel.training import GradientRectifier


@dataclass
class Setup:
    config: Config  # with nothing left to a default
    classes: list[str]
    data_config: dict[str, Any]  # timm's description of the preprocessing
    train: Pixels
    validation: Pixels
    test: Pixels
    digests: dict[str, str]  # of what the settings only point to


def set_up(config: Config) -> Setup:
    if not timm.optim.list_optimizers(config.optimizer.lower()):
        raise ValueError(f"timm has no optimizer {config.optimizer!r}. Try adamw, momentum or sgd.")
    splits = load_splits(
        config.data, image_column=config.image_column, label_column=config.label_column, holdout=config.holdout
    )
    config = _resolve(config, splits)
    model = build_model(config, len(splits.classes))
    if config.checkpoint:
        _match_classes(splits, model, config)
    trained = config.pretrained or config.checkpoint
    asked = {"img_size": config.image_size} if trained else {"img_size": config.image_size, "crop_pct": 1.0}
    data_config = timm.data.resolve_data_config(asked, model=model)
    config.image_size = data_config["input_size"][-1]
    if config.augment is None:
        small = data_config["input_size"][-1] <= 64
        config.augment = "crop" if config.data == DIGITS else "crop_flip" if small else "resized_crop"
    _try_model(model, config, data_config)

    parts = [splits.train, splits.validation, splits.test]
    if config.max_images is not None:
        draws = [np.random.default_rng(0).permutation(len(part))[: config.max_images] for part in parts]
        parts = [part.subset(np.sort(draw)) for part, draw in zip(parts, draws, strict=True)]
    train = Pixels(parts[0], data_config, config.augment)
    digests = {"data": _data_digest(splits)} | ({"weights": weights_digest(model)} if config.checkpoint else {})
    validation, test = (Pixels(part, data_config) for part in parts[1:])
    return Setup(config, splits.classes, data_config, train, validation, test, digests)


def _data_digest(splits: Splits) -> str:
    """Of the classes, every label, and a sample of the images."""
    digest = hashlib.sha256(repr(splits.classes).encode())
    for part in (splits.train, splits.validation, splits.test):
        digest.update(part.labels.tobytes())
        for index in np.unique(np.linspace(0, len(part) - 1, 32).astype(int)):
            digest.update(part.open(index).tobytes())
    return digest.hexdigest()


def _resolve(config: Config, splits: Splits) -> Config:
    config = config.model_copy()
    trained = config.pretrained or config.checkpoint is not None
    if config.freeze_backbone is None:
        config.freeze_backbone = config.checkpoint is not None
    if config.fgr_start is None:
        config.fgr_start = 0 if trained else config.epochs * 4 // 7  # the paper's 200 of 350
    if config.lr is None:
        config.lr = 3e-4 if trained and not config.freeze_backbone else 1e-3
    if config.image_size is None and not trained:
        sample = np.linspace(0, len(splits.train) - 1, 32).astype(int)
        config.image_size = min(statistics.median_low(min(splits.train.open(index).size) for index in sample), 224)
    return config


def build_model(config: Config, classes: int) -> nn.Module:
    """A fresh model, drawn from the global generator. A checkpoint keeps its own head."""
    name, arguments = config.model, {"num_classes": classes, "pretrained": config.pretrained}
    weights = None
    if config.checkpoint is not None:
        path = Path(config.checkpoint).expanduser()
        folders = (path, path / "checkpoint", *([path.parent] if path.name == "model.safetensors" else []))
        folder = next((folder for folder in folders if (folder / "config.json").is_file()), None)
        if folder is not None:
            name, arguments = f"local-dir:{folder}", {"pretrained": True}
        elif path.is_file():
            weights = path
        else:
            raise ValueError(f"The checkpoint {path} is neither a file of weights nor a folder with a config.json.")
    if ":" not in name and not timm.is_model(name):
        near = difflib.get_close_matches(name, timm.list_models(), n=3)
        raise ValueError(f"timm has no model {name!r}. Similar names: {near}. For a Hub id, write hf-hub:owner/name.")
    try:
        size = {"img_size": config.image_size}
        model = timm.create_model(**timm.models.resolve_model_input_args(name, size, **arguments | config.model_args))
        if weights is not None:
            timm.models.load_checkpoint(model, str(weights))
    except (RuntimeError, TypeError) as error:
        cause = " ".join(str(error).split())[:400]
        raise ValueError(
            f"Cannot build {name} for {classes} classes: {cause} Check --model, --model-args and --checkpoint."
        ) from None
    if config.freeze_backbone:
        model.requires_grad_(False)
        for head in find_head(model):
            head.requires_grad_(True)
    return model


def _match_classes(splits: Splits, model: Any, config: Config) -> None:
    """Number the labels as the checkpoint's head does."""
    known = class_names(model)
    try:
        order = match_classes(splits.classes, known, model.num_classes)
    except ValueError as error:
        raise ValueError(f"{error} For a new head, use --model local-dir:{config.checkpoint} --pretrained.") from None
    for part in (splits.train, splits.validation, splits.test):
        part.labels = order[part.labels]
    named = dict(zip(order.tolist(), splits.classes, strict=True))
    splits.classes = known or [named.get(index, str(index)) for index in range(model.num_classes)]


def _try_model(model: nn.Module, config: Config, data_config: dict[str, Any]) -> None:
    if any(METHODS[name].rectified for name in config.method) or config.freeze_backbone:
        GradientRectifier(model, scope=config.scope).remove()
    try:
        with evaluating(model), torch.no_grad():
            model(normalise(torch.zeros(2, 3, *data_config["input_size"][1:]), data_config))
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"The model cannot take {config.image_size} px RGB images ({error}). Set --image-size."
        ) from None
