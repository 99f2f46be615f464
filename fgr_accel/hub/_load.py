"""The one loader: any checkpoint becomes a model, its preprocessing and its class names."""

import contextlib
import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import nn

from fgr_accel._core.files import StrPath, check_stamp, read_json_object, read_tensors, stamp
from fgr_accel._core.tasks import MULTILABEL_PROBLEM, mark_multilabel
from fgr_accel.data._preprocessing import Preprocessing
from fgr_accel.hub._checkpoint import Checkpoint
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
from fgr_accel.hub._record import RECORDS, Record
from fgr_accel.hub._remote import locate
from fgr_accel.hub._weights_file import load_weights, load_weights_file


def load_checkpoint(
    source: StrPath,
    *,
    model: str | nn.Module | None = None,
    model_args: Mapping[str, Any] | None = None,
    image_size: int | None = None,
    labels: Sequence[str] | None = None,
    ema: bool | None = None,
    revision: str | None = None,
    token: str | None = None,
) -> Checkpoint:
    """Load any image classifier, or a transformers text classifier, with its own preprocessing and class names.

    No code from it is run. A calibrator that was folded into the head is taken out again, and is in `calibrator`.

    Only safetensors are read from a folder. A file of timm's train.py is read with `weights_only`, and its stored
    arguments give the architecture and the preprocessing. Bare weights, alone or under a key such as `state_dict`, get
    their architecture's default preprocessing. A PEFT adapter is merged into its base, which needs `peft`.

    The commands and recipes match a data set's classes to the outputs like this, and print the match:

    - Names are matched by name, whatever their letter case and separators. ImageNet's WordNet ids count too, and an
      unknown name is refused. If a table lists its classes in the model's order and spells at most a tenth
      differently, those go by position, with a warning.
    - Numbers are output numbers: from 0 if there is a 0, and from 1 if the largest is the number of outputs. Other
      numbered folders are refused until you add an empty folder `0`; a table's other labels count from 0.
    - For a model without names, folders go by position, sorted as its library sorts them: timm puts class2 before
      class10. It warns where the libraries differ.

    Args:
        source: A timm, transformers or PEFT adapter folder, a calibrated checkpoint, a run's folder, a Hub id, a file
            of timm's train.py, or a file of weights.
        model: For a file, the name of a timm architecture, in place of any that the file names. Or a module that you
            built again, such as a torchvision model, to load the weights into.
        model_args: More arguments for `timm.create_model`.
        image_size: The side of a square input, in place of the checkpoint's.
        labels: The class names in the order of the outputs, in place of the checkpoint's.
        ema: Take a file's averaged weights, if it has them.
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
    path = Path(source).expanduser()
    if path.name == WEIGHTS and path.with_name(CONFIG).is_file():
        source = path = path.parent
    if path.is_file():
        checkpoint = load_weights_file(
            path,
            model,
            model_args=model_args or {},
            image_size=image_size,
            ema=ema,
            classes=None if labels is None else len(labels),
        )
    else:
        folder = locate(source, revision, token)
        record = Record.read(folder)
        module = model if isinstance(model, nn.Module) else None
        checkpoint = load_folder(folder, module, model_args=model_args, image_size=image_size, token=token)
        unfold(checkpoint.model, folder, record.results)
        checkpoint.training_data = _training_data(record)
        if not path.exists():
            record.metadata = {"base_model": str(source)}
        RECORDS[checkpoint.model] = record
    if labels is not None:
        checkpoint.labels = checked_labels(labels, checkpoint.num_classes)
    if checkpoint.preprocessing is not None:
        checkpoint.preprocessing = checkpoint.preprocessing.changed(image_size=image_size)
    RECORDS[checkpoint.model] = checkpoint._record
    return checkpoint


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
        raise FileNotFoundError(f"{folder} is no timm or transformers checkpoint: it needs {CONFIG} and {WEIGHTS}.")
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
        if config.get("problem_type") == MULTILABEL_PROBLEM:
            mark_multilabel(model)
        return Checkpoint(model, preprocessing_of(model), class_names(model), folder, folder_order="natural")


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
    with _building(folder):
        model, found = builder.from_pretrained(
            folder, use_safetensors=True, trust_remote_code=False, output_loading_info=True, **options
        )
        if missing := sorted(set(found["missing_keys"]) - set(supplied)):
            raise ValueError(f"it lacks the weights {missing[:3]}")
    # Weights mapped from the file are aligned as its header happens to leave them, which moves the last digit.
    return copy.deepcopy(model).eval()


def _load_adapter(folder: Path, token: str | None) -> Checkpoint:
    """A PEFT adapter of a transformers model, merged into its base."""
    try:
        import peft
    except ImportError:
        raise ValueError(f"{folder} holds a PEFT adapter. Run `pip install peft` to load it.") from None

    base = read_json_object(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    if not base or not (folder / ADAPTER_WEIGHTS).is_file():
        raise ValueError(
            f"An adapter needs {ADAPTER_WEIGHTS}, and base_model_name_or_path in {folder / ADAPTER_CONFIG}."
        )
    base_folder = locate(base, None, token)
    weights, _ = read_tensors(folder / ADAPTER_WEIGHTS)
    whole = {name.removeprefix("base_model.model."): tensor for name, tensor in weights.items()}
    heads = [tensor for name, tensor in whole.items() if re.fullmatch(r"classifier(\.\w+)?\.weight", name)]
    heads = [tensor for tensor in heads if tensor.ndim == 2]
    options: dict[str, Any] = {}
    if len(heads) == 1 and len(heads[0]) != len(read_json_object(base_folder / CONFIG).get("id2label", "01")):
        names = {index: f"LABEL_{index}" for index in range(len(heads[0]))}  # the base's names are for another head
        options = {"id2label": names, "label2id": None, "ignore_mismatched_sizes": True}
    model = _load_transformers(base_folder, list(whole), **options)
    with _building(folder):
        adapted = peft.get_peft_model(model, peft.PeftConfig.from_pretrained(str(folder)))
        result: Any = peft.set_peft_model_state_dict(adapted, weights)
        if unused := result.unexpected_keys:
            raise ValueError(f"its base has no place for {unused[:3]}")
        model = adapted.merge_and_unload().requires_grad_(True).eval()
    return Checkpoint(model, preprocessing_of(model, stored_processor(folder)), class_names(model), folder)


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
