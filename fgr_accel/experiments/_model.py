"""Builds the model that a config names, and finds its preprocessing."""

import difflib
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import errors, hf_hub_download
from torch import nn

import fgr_accel.networks  # noqa: F401
from fgr_accel._core.files import could_be_hub_id, read_json_object
from fgr_accel._core.models import find_head
from fgr_accel.data._class_files import read_class_names
from fgr_accel.data._digests import ImageDigests, read_digests
from fgr_accel.data._preprocessing import Preprocessing, processor_for
from fgr_accel.experiments._config import Config
from fgr_accel.hub import Checkpoint, load_checkpoint
from fgr_accel.hub._layout import CONFIG, DIGESTS, PROCESSOR
from fgr_accel.hub._model_libraries import is_transformers, preprocessing_of
from fgr_accel.hub._weights_file import UnnamedArchitectureError

TRANSFORMERS = "transformers:"


class ModelSource:
    """Where a config's model comes from: a checkpoint, timm or transformers.

    Attributes:
        checkpoint: The config's checkpoint, if it has one.
        model: One instance of the model, to check things on.
    """

    def __init__(self, config: Config, classes: int) -> None:
        self._config, self._classes = config.model_copy(), classes
        self._name = config.model if config.checkpoint else _with_library(config.model)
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
        folder = self._name.partition(":")[2]  # the hashes are never pushed, so a Hub id has none
        return read_digests(Path(folder, DIGESTS)) if folder and self._config.pretrained else ImageDigests()

    def is_transformer(self) -> bool:
        """Whether it has attention layers, by their names in timm, transformers and torch."""
        return any("attention" in type(module).__name__.lower() for module in self.model.modules())

    def preprocessing(self) -> Preprocessing:
        """The model's own preprocessing, with the config's changes."""
        config = self._config
        own = preprocessing_of(self.model) if self.checkpoint is None else self.checkpoint.preprocessing
        if own is None:
            raise ValueError(f"{config.checkpoint or config.model} has no {PROCESSOR}. Save the image processor there.")
        if is_transformers(self.model) and not (config.pretrained or config.checkpoint):
            own = Preprocessing(processor_for(own.data_config), own.channels)  # new weights need no channel order
        crop_pct = config.crop_pct or (1.0 if config.squash or not (config.pretrained or config.checkpoint) else None)
        crop: dict[str, Any] = {"crop_pct": crop_pct, "crop_mode": "squash" if config.squash else None}
        return own.changed(image_size=config.image_size, mean=config.mean, std=config.std, **crop)

    def _frozen(self, model: nn.Module) -> nn.Module:
        if self._config.freeze_backbone:
            model.requires_grad_(False)
            for head in find_head(model):
                head.requires_grad_(True)
        return model

    def _load(self, source: str) -> Checkpoint:
        config = self._config
        options: dict[str, Any] = {"model_args": config.model_args, "image_size": config.image_size}
        options["labels"] = None if config.labels is None else read_class_names(config.labels, config.encoding)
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
        name = self._name
        try:
            return self._from_transformers() if name.startswith(TRANSFORMERS) else self._from_timm()
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            cause = " ".join(str(error).split())[:400]
            other = " To start from random weights, give --no-pretrained." if self._config.pretrained else ""
            raise ValueError(
                f"Cannot build {name} for {self._classes} classes: {cause} Check --model and --model-args.{other}"
            ) from None

    def _from_timm(self) -> nn.Module:
        config = self._config
        options = {"num_classes": self._classes, "pretrained": config.pretrained} | config.model_args
        arguments = timm.models.resolve_model_input_args(self._name, {"img_size": config.image_size}, **options)
        return timm.create_model(**arguments)

    def _from_transformers(self) -> nn.Module:
        from transformers import AutoConfig, AutoModelForImageClassification as Auto

        name = self._name.removeprefix(TRANSFORMERS)
        shape = AutoConfig.from_pretrained(name, trust_remote_code=False, **self._config.model_args)
        shape.id2label = {index: f"LABEL_{index}" for index in range(self._classes)}
        shape.label2id = {label: index for index, label in shape.id2label.items()}
        if not self._config.pretrained:
            return Auto.from_config(shape, trust_remote_code=False)
        options = {"use_safetensors": True, "trust_remote_code": False, "ignore_mismatched_sizes": True}
        return Auto.from_pretrained(name, config=shape, dtype="float32", **options)


def _with_library(name: str) -> str:
    """The name of a Hub id or a folder with the prefix of the library that its config is for. Other names stay."""
    if name.startswith((TRANSFORMERS, "hf-hub:", "hf_hub:", "local-dir:")) or timm.is_model(name):
        return name
    if (Path(name).expanduser() / CONFIG).is_file():
        name = str(Path(name).expanduser())
        path, timm_prefix = Path(name, CONFIG), "local-dir:"
    elif could_be_hub_id(name):
        try:
            path, timm_prefix = Path(hf_hub_download(name, CONFIG)), "hf-hub:"
        except (errors.EntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError) as error:
            raise ValueError(
                f"{name} is no model's folder, and its {CONFIG} could not be had from the Hub ({type(error).__name__})"
                ". Check the name and the connection; a private repository needs `hf auth login`."
            ) from None
    else:
        near = difflib.get_close_matches(name, timm.list_models(), n=3)
        raise ValueError(f"{name!r} is no timm model, Hub id (owner/name) or model's folder. Similar names: {near}.")
    return (TRANSFORMERS if "model_type" in read_json_object(path) else timm_prefix) + name
