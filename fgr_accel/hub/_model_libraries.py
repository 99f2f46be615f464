"""Where timm and transformers keep a model's class names, preprocessing and weights."""

import copy
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from safetensors import SafetensorError
from torch import Tensor

from fgr_accel._core.rgb import to_rgb

WEIGHTS, CONFIG, PROCESSOR = "model.safetensors", "config.json", "preprocessor_config.json"
_FOLDED = "A calibrator is folded into this head by fgr-accel; do not calibrate it again. Weights: "


def is_transformers(model: Any) -> bool:
    return hasattr(model, "save_pretrained") and hasattr(model, "config")


def require_host(model: Any) -> None:
    if not is_transformers(model) and "architecture" not in getattr(model, "pretrained_cfg", {}):
        raise ValueError(
            f"A checkpoint needs a timm or transformers model, not {type(model).__name__}. For any other, save "
            "the weights yourself and the calibrator with calibrator.save()."
        )


def output_count(model: Any) -> int | None:
    if is_transformers(model):
        return model.config.num_labels
    if not hasattr(model, "pretrained_cfg"):
        return None
    return getattr(model.get_classifier(), "out_features", model.num_classes)  # a head set by hand leaves that stale


def class_names(model: Any) -> list[str] | None:
    count = output_count(model) or 0
    if is_transformers(model):
        by_index = model.config.id2label
        return None if by_index[0] == "LABEL_0" else [by_index[index] for index in range(count)]
    config = getattr(model, "pretrained_cfg", {})
    names = config.get("label_names")
    if isinstance(names, Mapping):
        names = [names.get(str(index), names.get(index, str(index))) for index in range(count)]
    if names and len(names) == max(count, 2):
        return [str(name) for name in names]
    if count and count == config.get("num_classes"):
        from timm.data import ImageNetInfo, infer_imagenet_subset

        if (subset := infer_imagenet_subset(model)) is not None:
            return list(map(ImageNetInfo(subset).index_to_description, range(count)))
    return None


def folded_weights(model: Any) -> str | None:
    """The digest that the model's weights had when a calibrator was folded into them, if one was."""
    own = (
        getattr(model.config, "fgr_accel", "")
        if is_transformers(model)
        else getattr(model, "pretrained_cfg", {}).get("notes")
    )
    match = re.search(re.escape(_FOLDED) + r"(\w+)", str(own))
    return match[1] if match else None


def is_folded(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and _FOLDED.encode() in (folder / CONFIG).read_bytes()


def mark_folded(model: Any, digest: str) -> None:
    """In a field of the config that the host's own loading and saving keep."""
    if is_transformers(model):
        model.config.fgr_accel = _FOLDED + digest
    else:
        notes = model.pretrained_cfg.get("notes") or []
        notes = [note for note in ([notes] if isinstance(notes, str) else notes) if not note.startswith(_FOLDED)]
        model.pretrained_cfg["notes"] = [*notes, _FOLDED + digest]


def default_preprocessing(model: Any) -> Any:
    """timm's data config, or the image processor stored where a transformers model came from. None if unknown."""
    if is_transformers(model):
        from transformers import AutoImageProcessor

        try:
            return (
                AutoImageProcessor.from_pretrained(model.name_or_path, trust_remote_code=False)
                if model.name_or_path
                else None
            )
        except OSError:
            return None
    if not hasattr(model, "pretrained_cfg"):
        return None
    from timm.data import resolve_model_data_config

    return resolve_model_data_config(model)


def normalisation(model: Any, preprocessing: Any) -> tuple[Any, Any]:
    """The mean and std; None for images that stay in [0, 1]."""
    own = getattr(preprocessing, "data_config", preprocessing)  # a timm model inside transformers has one
    if isinstance(own, Mapping):
        from timm.data import resolve_model_data_config

        own = resolve_model_data_config(model, own)
        return own["mean"], own["std"]
    return (own.image_mean, own.image_std) if own.do_normalize else (None, None)


class Transform:
    """A PIL image of any mode to a model's input [C, H, W]."""

    def __init__(self, preprocessing: Any) -> None:
        self.processor, self.steps, self.grey = preprocessing, None, False
        if isinstance(preprocessing, Mapping):
            from timm.data import create_transform

            self.steps, self.grey = create_transform(**preprocessing), preprocessing["input_size"][0] == 1

    def __call__(self, image: Image.Image) -> Tensor:
        image = to_rgb(image)
        if self.steps is None:
            return self.processor(image, return_tensors="pt")["pixel_values"][0]
        return self.steps(image.convert("L") if self.grey else image)


def save_model(model: Any, folder: Path, labels: Sequence[str] | None, preprocessing: Any) -> None:
    """Write the host's own files. `model` is a copy on the CPU, which this may change."""
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.contiguous()
    if is_transformers(model):
        if labels is not None and len(labels) == model.config.num_labels:
            model.config.id2label = dict(enumerate(labels))
            model.config.label2id = {name: index for index, name in enumerate(labels)}
        model.save_pretrained(folder)
        if preprocessing is None:
            warnings.warn("No image processor is known, so none is saved. Give it as preprocessing=.", stacklevel=3)
        else:
            preprocessing.save_pretrained(folder)
        return
    from timm.models import save_for_hf

    extra = {"label_names": list(labels)} if labels is not None else {}
    save_for_hf(model, str(folder), extra, safe_serialization=True, data_config=preprocessing)
    config = json.loads((folder / CONFIG).read_bytes())
    config.get("model_args", {}).pop("num_classes", None)  # transformers would pass it twice
    (folder / CONFIG).write_text(json.dumps(config, indent=2))


def load_model(folder: Path) -> Any:
    """The model of a timm or transformers folder, in eval mode. Only safetensors are read, and no code is run."""
    if not (folder / CONFIG).is_file() or not any(folder.glob("model*.safetensors")):
        raise FileNotFoundError(f"{folder} is no timm or transformers checkpoint: it needs {CONFIG} and {WEIGHTS}.")
    try:
        if "model_type" in json.loads((folder / CONFIG).read_bytes()):
            from transformers import AutoModelForImageClassification as Auto

            model, found = Auto.from_pretrained(
                folder, use_safetensors=True, trust_remote_code=False, output_loading_info=True
            )
            if found["missing_keys"]:
                raise ValueError(f"it lacks the weights {sorted(found['missing_keys'])[:3]}")
            # Weights mapped from the file are aligned as its header happens to leave them, which moves the last digit.
            return copy.deepcopy(model).eval()
        import timm

        import fgr_accel.networks  # noqa: F401

        return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    except (LookupError, RuntimeError, SafetensorError, TypeError, ValueError) as error:
        raise ValueError(f"The classifier in {folder} is cut off or cannot be built ({str(error)[:300]}).") from None
