"""What a model in memory says about itself: its library, outputs, class names, inputs, and any folding."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from torch import nn

from fgr_accel._core.models import last_layers, unwrap
from fgr_accel.data._preprocessing import Preprocessing
from fgr_accel.hub._layout import TOKENIZER_FILES, files_in

_FOLDED = "A calibrator is folded into this head by fgr-accel; do not calibrate it again. Weights: "


def has_adapters(model: Any) -> bool:
    return hasattr(model, "peft_config") and hasattr(model, "get_base_model")


def base_model(model: Any) -> Any:
    """The model inside any compile, data-parallel and PEFT wrappers."""
    model = unwrap(model)
    return model.get_base_model() if has_adapters(model) else model


def is_transformers(model: Any) -> bool:
    return hasattr(model, "save_pretrained") and hasattr(getattr(model, "config", None), "id2label")


def library_of(model: Any) -> Literal["transformers", "timm", "pytorch"]:
    """The library that can build the model again from its config; "pytorch" if only its owner can."""
    if is_transformers(model):
        return "transformers"
    return "timm" if "architecture" in getattr(model, "pretrained_cfg", {}) else "pytorch"


def architecture_of(model: Any) -> str:
    return model.pretrained_cfg["architecture"] if library_of(model) == "timm" else type(model).__name__


def output_count(model: Any) -> int | None:
    if is_transformers(model):
        return model.config.num_labels
    if not hasattr(model, "pretrained_cfg"):
        return None
    return getattr(model.get_classifier(), "out_features", model.num_classes)  # a head set by hand leaves that stale


def resize_head(model: Any, names: Sequence[str]) -> None:
    """Keep the first outputs of the model's last layer, one for each name, and make its config say so."""
    for layer in last_layers(model):
        for name, values in list(layer.named_parameters()):
            setattr(layer, name, nn.Parameter(values.detach()[: len(names)].clone()))
        setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", len(names))
    for module in model.modules():
        for attribute in {"num_classes", "num_labels"} & vars(module).keys():
            setattr(module, attribute, len(names))
    if is_transformers(model):
        model.config.id2label = dict(enumerate(names))
        model.config.label2id = {name: index for index, name in enumerate(names)}
    elif library_of(model) == "timm":
        model.pretrained_cfg = model.pretrained_cfg | {"num_classes": len(names), "label_names": list(names)}
        model.pretrained_cfg.pop("label_descriptions", None)


def checked_labels(labels: Sequence[str], classes: int | None) -> list[str]:
    if isinstance(labels, Mapping | str | set):
        raise ValueError("labels must be a list of names in the order of the model's outputs.")
    names = [str(name) for name in labels]
    if classes is not None and len(names) != classes:
        raise ValueError(f"There are {len(names)} class names for {classes} classes.")
    return names


def class_names(model: Any) -> list[str] | None:
    """A name for each class, or None. A single output stands for two classes."""
    count = output_count(model) or 0
    if is_transformers(model):
        by_index = model.config.id2label
        if count < 2 or by_index.get(0) == "LABEL_0" or set(by_index) != set(range(count)):
            return None
        return [str(by_index[index]) for index in range(count)]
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


def preprocessing_of(model: Any, given: Any = None) -> Preprocessing | None:
    """The preprocessing that is `given` in any form, completed from the model's config; or else the model's own."""
    if isinstance(given, Preprocessing):
        return given
    if library_of(model) == "timm" and (given is None or isinstance(given, Mapping)):
        from timm.data import resolve_input_data_config

        given = dict(given or {})
        if isinstance(given.get("input_size"), int):
            raise ValueError("input_size must be (channels, height, width).")
        return Preprocessing(given | resolve_input_data_config(model, given))
    if given is None and is_transformers(model) and model.name_or_path and not takes_text(model):
        given = stored_processor(model.name_or_path)
    if given is None:
        return None
    config = getattr(model, "config", None)
    return Preprocessing(given, getattr(getattr(config, "vision_config", config), "num_channels", 3))


def stored_processor(source: str | Path) -> Any:
    from transformers import AutoImageProcessor

    try:
        return AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    except OSError:
        return None


def takes_text(model: Any) -> bool:
    return type(model).__name__.endswith("ForSequenceClassification") and hasattr(model, "save_pretrained")


def tokenizer_of(model: Any, given: Any = None) -> Any:
    """The tokenizer that is `given`, or else that of the place which the model was loaded from; or None."""
    if given is not None and not (takes_text(model) and hasattr(given, "save_pretrained")):
        raise ValueError("tokenizer= takes a transformers tokenizer, for a transformers sequence classifier.")
    if given is not None or not takes_text(model) or not model.name_or_path:
        return given
    if Path(model.name_or_path).is_dir() and not files_in(Path(model.name_or_path), TOKENIZER_FILES):
        return None  # transformers would build one with an empty vocabulary
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)
    except OSError:
        return None


def folded_weights(model: Any) -> str | None:
    """The digest that the model's weights had when a calibrator was folded into them, if one was."""
    if library_of(model) == "timm":
        note = model.pretrained_cfg.get("notes")
    else:
        note = getattr(model.config if is_transformers(model) else model, "fgr_accel", "")
    match = re.search(re.escape(_FOLDED) + r"(\w+)", str(note))
    return match[1] if match else None


def mark_folded(model: Any, digest: str | None) -> None:
    """In a field of the config that the library's own loading and saving keep. None removes the mark."""
    mark = "" if digest is None else _FOLDED + digest
    if library_of(model) == "timm":
        notes = model.pretrained_cfg.get("notes") or []
        notes = [note for note in ([notes] if isinstance(notes, str) else notes) if not note.startswith(_FOLDED)]
        model.pretrained_cfg["notes"] = [*notes, mark] if mark else notes or None
    else:
        owner = model.config if is_transformers(model) else model
        owner.fgr_accel = mark
        if not mark:
            del owner.fgr_accel
