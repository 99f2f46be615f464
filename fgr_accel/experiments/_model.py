"""Builds the model that a config names, and finds its preprocessing."""

import difflib
from pathlib import Path
from typing import Any

import timm
from torch import nn

import fgr_accel.networks  # noqa: F401
from fgr_accel._core.models import find_head
from fgr_accel.data._class_files import read_class_names
from fgr_accel.data._digests import ImageDigests, read_digests
from fgr_accel.data._preprocessing import Preprocessing, processor_for
from fgr_accel.experiments._config import Config
from fgr_accel.hub import Checkpoint, load_checkpoint
from fgr_accel.hub._layout import DIGESTS, PROCESSOR
from fgr_accel.hub._model_libraries import is_transformers, preprocessing_of
from fgr_accel.hub._weights_file import UnnamedArchitectureError

TRANSFORMERS, _LOCAL_TIMM = "transformers:", "local-dir:"


class ModelSource:
    """Where a config's model comes from: a checkpoint, timm or transformers.

    Attributes:
        checkpoint: The config's checkpoint, if it has one.
        model: One instance of the model, to check things on.
    """

    def __init__(self, config: Config, classes: int) -> None:
        self._config, self._classes = config.model_copy(), classes
        self.checkpoint = None if config.checkpoint is None else self._load(config.checkpoint)
        self.model: Any = self._frozen(self._create() if self.checkpoint is None else self.checkpoint.model)

    def build(self) -> nn.Module:
        """A new instance, drawn from the global generator. A checkpoint keeps its own head."""
        if self.checkpoint is None:
            return self._frozen(self._create())
        return self._frozen(self._load(str(self.checkpoint.folder or self._config.checkpoint)).model)

    def name(self) -> str:
        """The config's `model`, or the architecture that a file of weights names in place of the default."""
        config = self._config
        if self.checkpoint is None or self.checkpoint.folder is not None or "model" in config.model_fields_set:
            return config.model
        architecture, tag = self.model.pretrained_cfg["architecture"], self.model.pretrained_cfg.get("tag")
        return f"{architecture}.{tag}" if tag and architecture != config.model else architecture

    def seen_images(self) -> ImageDigests:
        """The images that the starting weights are known to have seen."""
        if self.checkpoint is not None:
            return self.checkpoint.digests
        name = self._config.model
        if self._config.pretrained and name.startswith((TRANSFORMERS, _LOCAL_TIMM)):
            return read_digests(Path(name.partition(":")[2], DIGESTS))
        return ImageDigests()

    def preprocessing(self) -> Preprocessing:
        """The model's own preprocessing, with the config's changes."""
        config = self._config
        own = preprocessing_of(self.model) if self.checkpoint is None else self.checkpoint.preprocessing
        if own is None:
            raise ValueError(f"{config.checkpoint or config.model} has no {PROCESSOR}. Save the image processor there.")
        if is_transformers(self.model) and not (config.pretrained or config.checkpoint):
            own = Preprocessing(processor_for(own.data_config), own.channels)  # new weights need no channel order
        return own.changed(image_size=config.image_size, **requested_preprocessing(config))

    def _frozen(self, model: nn.Module) -> nn.Module:
        if self._config.freeze_backbone:
            model.requires_grad_(False)
            for head in find_head(model):
                head.requires_grad_(True)
        return model

    def _load(self, source: str) -> Checkpoint:
        config = self._config
        options: dict[str, Any] = {"model_args": config.model_args, "image_size": config.image_size}
        options["labels"] = None if config.labels is None else read_class_names(config.labels)
        try:
            return load_checkpoint(
                source, model=config.model if "model" in config.model_fields_set else None, **options
            )
        except UnnamedArchitectureError:
            return load_checkpoint(source, model=config.model, **options)
        except FileNotFoundError as error:
            raise ValueError(
                f"The checkpoint {source} is neither a file of weights nor a model's folder or Hub id. A run has one "
                f"in METHOD-seedN/ unless save_checkpoint was off. {error}"
            ) from None

    def _create(self) -> nn.Module:
        name = self._config.model
        if ":" not in name and not timm.is_model(name):
            near = difflib.get_close_matches(name, timm.list_models(), n=3)
            raise ValueError(
                f"timm has no model {name!r}. Similar names: {near}. For a Hub id, write hf-hub:owner/name or "
                f"{TRANSFORMERS}owner/name."
            )
        try:
            return self._from_transformers() if name.startswith(TRANSFORMERS) else self._from_timm()
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            cause = " ".join(str(error).split())[:400]
            raise ValueError(
                f"Cannot build {name} for {self._classes} classes: {cause} Check --model and --model-args."
            ) from None

    def _from_timm(self) -> nn.Module:
        config = self._config
        options = {"num_classes": self._classes, "pretrained": config.pretrained} | config.model_args
        arguments = timm.models.resolve_model_input_args(config.model, {"img_size": config.image_size}, **options)
        return timm.create_model(**arguments)

    def _from_transformers(self) -> nn.Module:
        from transformers import AutoConfig, AutoModelForImageClassification as Auto

        name = self._config.model.removeprefix(TRANSFORMERS)
        shape = AutoConfig.from_pretrained(name, trust_remote_code=False, **self._config.model_args)
        shape.id2label = {index: f"LABEL_{index}" for index in range(self._classes)}
        shape.label2id = {label: index for index, label in shape.id2label.items()}
        if not self._config.pretrained:
            return Auto.from_config(shape, trust_remote_code=False)
        options = {"use_safetensors": True, "trust_remote_code": False, "ignore_mismatched_sizes": True}
        return Auto.from_pretrained(name, config=shape, dtype="float32", **options)


def requested_preprocessing(config: Config) -> dict[str, Any]:
    """The config's changes to a model's preprocessing, apart from the size. None keeps the model's own value."""
    crop_pct = config.crop_pct
    if crop_pct is None and (config.squash or not (config.pretrained or config.checkpoint)):
        crop_pct = 1.0
    crop_mode = "squash" if config.squash else None
    return {"crop_pct": crop_pct, "crop_mode": crop_mode, "mean": config.mean, "std": config.std}
