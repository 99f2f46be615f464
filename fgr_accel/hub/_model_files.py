"""Writes a model's own files, as its library expects them, and compares weights with those in a file."""

import contextlib
import copy
import hashlib
import json
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from fgr_accel._core.files import read_json_object, stamp
from fgr_accel._core.inference import to_model
from fgr_accel._core.models import logits_of, unwrap
from fgr_accel._core.tasks import MULTILABEL_PROBLEM, is_multilabel
from fgr_accel.data._preprocessing import Preprocessing
from fgr_accel.hub._checkpoint import Record
from fgr_accel.hub._layout import CONFIG, HEAD, UNFOLDED, WEIGHT_FILES, WEIGHTS, files_in
from fgr_accel.hub._load import load_folder
from fgr_accel.hub._model_libraries import folded_weights, has_adapters, library_of, takes_text

# Keys of a config that describe the model. Where a save leaves one out, an earlier value would be wrong.
_WRITTEN_KEYS = ["global_pool", "label_names", "model_args", "problem_type", "data_config", "processor_channels"]
_WRITTEN_KEYS += ["crop_border_pixels", "fgr_accel", "_name_or_path", "torch_dtype"]


def copy_to_save(model: nn.Module) -> Any:
    """A copy on the CPU without wrappers, with any PEFT adapters merged into its weights."""
    twin: Any = copy.deepcopy(unwrap(model)).cpu()
    vars(twin).pop("forward", None)  # Accelerate puts a mixed-precision wrapper there
    if has_adapters(twin):
        if not hasattr(twin, "merge_and_unload"):
            raise ValueError("This kind of PEFT adapter cannot be merged. Save the calibrator alone, with its save().")
        twin = twin.merge_and_unload()
    if getattr(twin, "main_input_name", "pixel_values") != "pixel_values" and not takes_text(twin):
        raise ValueError(
            f"Checkpoints are for classifiers only, and {type(twin).__name__} takes {twin.main_input_name}. "
            "Save the calibrator alone, with its save()."
        )
    return twin


def write_model(model: Any, folder: Path, record: Record) -> None:
    """`model` is from `copy_to_save`, and this may change it. Each library's writer returns the config."""
    writers = {"transformers": _write_transformers, "timm": _write_timm, "pytorch": _write_module}
    config = writers[library_of(model)](model, folder, record.labels, record.preprocessing)
    if is_multilabel(model):  # transformers reads this key of a timm config too
        config["problem_type"] = MULTILABEL_PROBLEM
    if takes_text(model):
        if record.tokenizer is None:
            raise ValueError("This text model's tokenizer is not known. Give it as tokenizer=.")
        record.tokenizer.save_pretrained(folder)

    # The keys that a user added to the earlier config stay. A transformers config has its own as attributes.
    earlier = {key: value for key, value in record.config.items() if not hasattr(getattr(model, "config", None), key)}
    config |= {key: value for key, value in earlier.items() if key not in config and key not in _WRITTEN_KEYS}
    if not set(record.labels or ()) <= set(config.get("label_descriptions") or ()):
        config.pop("label_descriptions", None)  # timm needs one for each name
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    for file in folder.glob("model*.safetensors"):
        shutil.copymode(folder / CONFIG, file)  # safetensors lets only the owner read


def _write_transformers(model: Any, folder: Path, labels: Any, preprocessing: Preprocessing | None) -> dict[str, Any]:
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.contiguous()
    if labels is not None and len(labels) == model.config.num_labels:
        model.config.id2label = dict(enumerate(labels))
        model.config.label2id = {name: index for index, name in enumerate(labels)}
    if preprocessing is None:
        if not takes_text(model):
            raise ValueError("This model's image processor is not known. Give it as preprocessing=.")
    elif hasattr(model, "timm_model"):  # its preprocessing is part of its config
        model.config.pretrained_cfg = getattr(model.config, "pretrained_cfg", {}) | preprocessing.data_config
    else:
        preprocessing.stored.save_pretrained(folder)
    model.save_pretrained(folder)
    return read_json_object(folder / CONFIG)


def _write_timm(model: Any, folder: Path, labels: Any, preprocessing: Preprocessing | None) -> dict[str, Any]:
    from timm.models import save_for_hf

    _separate_shared_weights(model)
    extra = {} if labels is None else {"label_names": list(labels)}
    save_for_hf(model, str(folder), extra, safe_serialization=True, data_config=preprocessing and preprocessing.stored)
    config = read_json_object(folder / CONFIG)
    config.get("model_args", {}).pop("num_classes", None)  # transformers would pass it twice
    if labels is not None:  # timm copies these from the top level when it loads
        for key in ("label_names", "label_descriptions"):
            if key in config["pretrained_cfg"]:
                config.setdefault(key, config["pretrained_cfg"].pop(key))
    if preprocessing is not None and (border := preprocessing.data_config.get("crop_border_pixels")):
        config["crop_border_pixels"] = border  # timm's own part of the config has no place for it
    return config


def _write_module(model: Any, folder: Path, labels: Any, preprocessing: Preprocessing | None) -> dict[str, Any]:
    _separate_shared_weights(model)
    save_file(model.state_dict(), folder / WEIGHTS)
    config = {"class": type(model).__name__, "label_names": labels, "folded_weights": folded_weights(model)}
    if preprocessing is not None and isinstance(preprocessing.stored, Mapping):
        config["data_config"] = preprocessing.data_config
    elif preprocessing is not None:
        config["processor_channels"] = preprocessing.channels
        preprocessing.stored.save_pretrained(folder)
    return stamp("module") | config


def _separate_shared_weights(model: nn.Module) -> None:
    """Give each entry of the state dict its own contiguous memory, which safetensors requires."""

    def separate(_: nn.Module, state: dict[str, Any], *__: Any) -> None:
        seen = set()
        for name, tensor in state.items():
            if not isinstance(tensor, Tensor):
                raise ValueError(f"The model's state holds {name}, which is no tensor. Save the calibrator alone.")
            storage = tensor.untyped_storage().data_ptr()
            state[name] = tensor.contiguous().clone() if storage in seen else tensor.contiguous()
            seen.add(storage)

    model.register_state_dict_post_hook(separate)


def probe_for(model: Any, input_size: Sequence[int] | None) -> Tensor | None:
    """Random input on which a save and a fold are checked. None if the model's input is not known."""
    generator = torch.Generator().manual_seed(0)
    if takes_text(model):  # a model without a padding token takes one text, and some need it to end properly
        config = model.config.get_text_config()
        tokens = torch.randint(config.vocab_size, (1, 8), generator=generator)
        if isinstance(end := getattr(config, "eos_token_id", None), int) and end < config.vocab_size:
            tokens[0, -1] = end
        return tokens
    return None if input_size is None else to_model(torch.randn(2, *input_size, generator=generator), model)


def check_reload(model: Any, folder: Path, probe: Tensor | None) -> None:
    """A library builds a model from its config, which knows nothing of layers that were swapped by hand."""
    if probe is None or library_of(model) == "pytorch":
        return
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        try:
            sides = (model, load_folder(folder).model)
            probe = probe.float() if probe.is_floating_point() else probe
            own, reloaded = (logits_of(side.float().eval()(probe)) for side in sides)
            same = bool((own - reloaded).abs().max() <= 1e-3 * own.abs().max())
        except (ValueError, FileNotFoundError):
            same = False
    if not same:
        raise ValueError(
            "This model would not load as it is: its layers differ from what its config builds. Make changes through "
            "its library (num_classes=, reset_classifier), or save the calibrator alone with its save()."
        )


def holds_weights(folder: Path, model: nn.Module) -> bool:
    """Whether the folder has the model's weights. Names do not count, as transformers changes some when it saves."""
    found: set[bytes] = set()
    for name in files_in(folder, [*WEIGHT_FILES[:2], HEAD, UNFOLDED]):
        with contextlib.suppress(SafetensorError), safe_open(folder / name, "pt") as stored:
            found |= _fingerprints(map(stored.get_tensor, stored.keys()))
    return bool(found) and _fingerprints(model.state_dict().values()) <= found


def _fingerprints(tensors: Iterable[Any]) -> set[bytes]:
    floats = (tensor for tensor in tensors if isinstance(tensor, Tensor) and tensor.is_floating_point())
    return {hashlib.sha256(tensor.float().contiguous().flatten().numpy().data).digest() for tensor in floats}
