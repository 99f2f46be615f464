"""The one loader: any checkpoint becomes a model, its preprocessing and its class names."""

import contextlib
import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import nn

from fgr_accel._core.files import StrPath, check_stamp, could_be_hub_id, read_json_object, read_tensors, stamp
from fgr_accel._core.models import find_head
from fgr_accel._core.tasks import MULTILABEL_PROBLEM, mark_multilabel
from fgr_accel.data._preprocessing import Preprocessing
from fgr_accel.hub._checkpoint import RECORDS, Checkpoint, Record
from fgr_accel.hub._fold import unfold
from fgr_accel.hub._layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, WEIGHTS
from fgr_accel.hub._model_libraries import (
    checked_labels,
    class_names,
    mark_folded,
    preprocessing_of,
    stored_processor,
    tokenizer_of,
)
from fgr_accel.hub._remote import locate
from fgr_accel.hub._weights_file import NO_HEAD, load_weights, load_weights_file

# What timm, the recipe and a browser put before a Hub id or a folder.
_PREFIXES = re.compile(r"(hf[-_]hub|transformers|local-dir):|hf://|https://(huggingface|hf)\.co/")


def load_checkpoint(
    source: StrPath,
    *,
    model: str | nn.Module | None = None,
    model_args: Mapping[str, Any] | None = None,
    image_size: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    crop_pct: float | None = None,
    labels: Sequence[str] | None = None,
    ema: bool | None = None,
    revision: str | None = None,
    token: str | None = None,
) -> Checkpoint:
    """Load any image classifier, or a transformers text classifier, with its own preprocessing and class names.

    No code from it is run. A calibrator that was folded into the head is taken out again, and is in `calibrator`.

    Only safetensors are read from a folder. A file of timm's train.py is read with `weights_only`, and its stored
    arguments give the architecture and the preprocessing. Bare weights, alone or under a key such as `state_dict`, get
    their architecture's default for any preprocessing that you do not give; `calibrate` tests that on its images. A
    PEFT adapter is merged into its base, which needs `peft`. The manual's page on data lists what is rebuilt, and how
    classes are matched.

    Args:
        source: A timm, transformers or PEFT adapter folder, a calibrated checkpoint, a run's folder, a Hub id, a file
            of timm's train.py, or a file of weights.
        model: For a file, the name of a timm architecture, in place of any that the file names. Or a module that you
            built again, such as a torchvision model, to load the weights into.
        model_args: More arguments for `timm.create_model`.
        image_size: The side of a square input, in place of the checkpoint's.
        mean: What is subtracted from pixels in [0, 1], in place of the checkpoint's: one value, or one a channel.
        std: The same for what they are then divided by.
        crop_pct: The part of the resized image's side that is kept, in place of the checkpoint's.
        labels: The class names in the order of the outputs, in place of the checkpoint's. For a file of train.py that
            kept its architecture's default head, the names of the trained outputs are enough; the others are removed.
        ema: Whether to take a file's averaged weights, if it has them. Default: if they have caught up in training.
        revision: A branch, tag or commit of the Hub repository.
        token: A Hub token. Default: that of `hf auth login`.

    Returns:
        The `Checkpoint`, with `model`, `preprocessing`, `labels`, `calibrator` and `digests`.

    Examples:
        >>> import timm
        >>> trained = timm.create_model("test_resnet", num_classes=2)
        >>> timm.models.save_for_hf(trained, "pets", {"label_names": ["cat", "dog"]}, safe_serialization=True)
        >>> checkpoint = load_checkpoint("pets")
        >>> checkpoint.labels, checkpoint.preprocessing.input_size, checkpoint.calibrator
        (['cat', 'dog'], (3, 160, 160), None)
    """
    if isinstance(source, str) and (prefix := _PREFIXES.match(source)) and not Path(source).exists():
        source = source[prefix.end() :].rstrip("/")
    if isinstance(source, str) and could_be_hub_id(source) and "@" in source and not Path(source).exists():
        source, revision = source.partition("@")[0], revision or source.partition("@")[2]
    path, labels = Path(source).expanduser(), None if labels is None else checked_labels(labels, None)
    if path.name == WEIGHTS and path.with_name(CONFIG).is_file():
        source = path = path.parent
    if path.is_file():
        checkpoint = load_weights_file(path, model, model_args or {}, image_size=image_size, ema=ema, labels=labels)
    else:
        folder = locate(source, revision, token)
        record = Record.read(folder)
        module = model if isinstance(model, nn.Module) else None
        try:
            checkpoint = load_folder(folder, module, model_args=model_args, image_size=image_size, token=token)
        except (FileNotFoundError, ValueError) as error:
            if not path.exists():  # the user knows it by its id, and not by its place in the cache
                error.args = (str(error).replace(str(folder), str(source)),)
            raise
        unfold(checkpoint.model, folder, record.results)
        checkpoint.training_data = _training_data(record)
        if not path.exists():
            record.metadata = {"base_model": str(source)}
        RECORDS[checkpoint.model] = record
    if labels is not None:
        checkpoint.labels = checked_labels(labels, checkpoint.num_classes)
    settings: dict[str, Any] = {"image_size": image_size, "mean": mean, "std": std, "crop_pct": crop_pct}
    checkpoint.preprocessing = _with_settings(checkpoint.preprocessing, settings)
    RECORDS[checkpoint.model] = checkpoint._record
    return checkpoint


def _with_settings(own: Preprocessing | None, settings: Mapping[str, Any]) -> Preprocessing | None:
    """The checkpoint's preprocessing with the caller's settings. A module that has none gets one from a size."""
    if own is None:
        if settings["image_size"] is None:
            return None
        own = Preprocessing({"input_size": (3, settings["image_size"], settings["image_size"])})
        own.assumed = ["mean", "std", "crop_pct"]
    changed = own.changed(**settings)
    changed.assumed = [key for key in own.assumed if settings[key] is None]
    return changed


def load_folder(
    folder: Path,
    module: nn.Module | None = None,
    *,
    model_args: Mapping[str, Any] | None = None,
    image_size: int | None = None,
    token: str | None = None,
) -> Checkpoint:
    """Only safetensors are read."""
    has_weights = any(folder.glob("model*.safetensors"))
    if not has_weights and (folder / ADAPTER_CONFIG).is_file():
        return _load_adapter(folder, token)
    if not has_weights or not (folder / CONFIG).is_file():
        raise FileNotFoundError(
            f"{folder} is no timm or transformers checkpoint: it needs {CONFIG} and {WEIGHTS}. If its weights are "
            "pickled, load them with their own library and save them as safetensors."
        )
    config = read_json_object(folder / CONFIG)
    if config.get("format") == stamp("module")["format"]:
        return _load_module(folder, config, module)
    if module is not None:
        raise ValueError(f"{folder} builds its own model from its {CONFIG}. Leave out model=.")
    if "model_type" in config:
        model = _load_transformers(folder)
        return Checkpoint(model, preprocessing_of(model), class_names(model), folder, tokenizer=tokenizer_of(model))
    import timm

    import fgr_accel.networks  # noqa: F401

    with _building(folder):
        options = {"pretrained": True, **(model_args or {})}
        arguments = timm.models.resolve_model_input_args(f"local-dir:{folder}", {"img_size": image_size}, **options)
        model = timm.create_model(**arguments).eval()
        preprocessing = preprocessing_of(model, {key: config[key] for key in ["crop_border_pixels"] if key in config})
    if not find_head(model):
        raise ValueError(f"{folder} {NO_HEAD}")
    if config.get("problem_type") == MULTILABEL_PROBLEM:
        mark_multilabel(model)
    return Checkpoint(model, preprocessing, class_names(model), folder)


@contextlib.contextmanager
def _building(folder: Path) -> Iterator[None]:
    try:
        yield
    except (LookupError, RuntimeError, SafetensorError, TypeError, ValueError) as error:
        raise ValueError(f"The classifier in {folder} is cut off or cannot be built ({str(error)[:300]}).") from None


def _load_transformers(folder: Path, supplied: Sequence[str] = (), **options: Any) -> Any:
    """`supplied` names the weights that an adapter brings, which the folder may lack."""
    import transformers

    with _building(folder):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        builder: Any = transformers.AutoModelForImageClassification
    elif any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
        builder = transformers.AutoModelForSequenceClassification
    else:
        raise ValueError(f"{folder} holds a {config.model_type} model that classifies neither images nor text.")
    if not supplied and all(name.endswith("Model") for name in config.architectures or [""]):
        raise ValueError(f"{folder} {NO_HEAD}")
    if config.problem_type == "regression":
        raise ValueError(f"{folder} was trained for regression, so its outputs are no logits of classes.")
    with _building(folder):
        model, found = builder.from_pretrained(
            folder, use_safetensors=True, trust_remote_code=False, output_loading_info=True, **options
        )
    if missing := sorted(set(found["missing_keys"]) - set(supplied)):
        lacks_head = all("classifier" in name for name in missing)
        raise ValueError(f"{folder} {NO_HEAD}" if lacks_head else f"{folder} lacks the weights {missing[:3]}.")
    # Weights mapped from the file are aligned as its header happens to leave them, which moves the last digit.
    return copy.deepcopy(model).eval()


def _load_adapter(folder: Path, token: str | None) -> Checkpoint:
    """A PEFT adapter of a transformers model, merged into its base."""
    try:
        import peft
    except ImportError:
        raise ValueError(f"{folder} holds a PEFT adapter. Run `pip install peft` to load it.") from None

    settings = read_json_object(folder / ADAPTER_CONFIG)
    if not (base := settings.get("base_model_name_or_path")) or not (folder / ADAPTER_WEIGHTS).is_file():
        raise ValueError(
            f"An adapter needs {ADAPTER_WEIGHTS}, and base_model_name_or_path in {folder / ADAPTER_CONFIG}."
        )
    base_folder = locate(base, None if Path(base).is_dir() else settings.get("revision"), token)
    weights, _ = read_tensors(folder / ADAPTER_WEIGHTS)
    whole = {name.removeprefix("base_model.model."): tensor for name, tensor in weights.items()}
    heads = [tensor for name, tensor in whole.items() if re.fullmatch(r"(classifier|score)(\.\w+)?\.weight", name)]
    heads = [tensor for tensor in heads if tensor.ndim == 2]
    options: dict[str, Any] = {}
    if (folder / CONFIG).is_file() and (own := read_json_object(folder / CONFIG).get("id2label")):
        names = {int(index): name for index, name in own.items()}
        options = {"id2label": names, "label2id": None, "ignore_mismatched_sizes": bool(heads)}
    elif len(heads) == 1 and len(heads[0]) != len(read_json_object(base_folder / CONFIG).get("id2label", "01")):
        names = {index: f"LABEL_{index}" for index in range(len(heads[0]))}  # the base's names are for another head
        options = {"id2label": names, "label2id": None, "ignore_mismatched_sizes": True}
    model = _load_transformers(base_folder, list(whole), **options)
    with _building(folder):
        config = peft.PeftConfig.from_pretrained(str(folder))
        config.base_model_name_or_path = model.name_or_path  # peft would warn that a Hub id has become a path
        adapted = peft.get_peft_model(model, config)
        result: Any = peft.set_peft_model_state_dict(adapted, weights)
        if unused := result.unexpected_keys:
            raise ValueError(f"its base has no place for {unused[:3]}")
        model = adapted.merge_and_unload().requires_grad_(True).eval()
    preprocessing = preprocessing_of(model, stored_processor(folder))
    return Checkpoint(model, preprocessing, class_names(model), folder, tokenizer=tokenizer_of(model))


def _load_module(folder: Path, config: Mapping[str, Any], module: nn.Module | None) -> Checkpoint:
    check_stamp(config, "module", folder / CONFIG)
    if module is None:
        raise ValueError(
            f"{folder} holds the weights of a {config.get('class')}, which only you can build. In Python, build it "
            "again and pass it: load_calibrated(folder, model=module)."
        )
    load_weights(module, read_tensors(folder / WEIGHTS)[0], folder / WEIGHTS)
    if config.get("problem_type") == MULTILABEL_PROBLEM:
        mark_multilabel(module)
    if config.get("folded_weights"):
        mark_folded(module, config["folded_weights"])
    preprocessing = None
    if config.get("data_config"):
        preprocessing = Preprocessing(config["data_config"])
    elif config.get("processor_channels"):
        preprocessing = Preprocessing(stored_processor(folder), config["processor_channels"])
    return Checkpoint(module.eval(), preprocessing, config.get("label_names"), folder)


def _training_data(record: Record) -> str | None:
    """The recipe names its data for the card, which is all that a checkpoint without hashes says about it."""
    match = re.fullmatch(r"[\d,]+ validation images of (.+)", str(record.results.get("fitted_on")))
    return match[1] if match else None
