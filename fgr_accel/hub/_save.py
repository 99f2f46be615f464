"""The one writer of checkpoint folders. A push sends what it wrote."""

import copy
import itertools
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from fgr_accel._core.files import read_json, write_json
from fgr_accel._core.models import unwrap, weights_digest
from fgr_accel._core.tasks import mark_multilabel
from fgr_accel.calibrators import Calibrator
from fgr_accel.calibrators._base import Folded
from fgr_accel.data._digests import write_digests
from fgr_accel.data._preprocessing import Preprocessing
from fgr_accel.hub import _layout as files
from fgr_accel.hub._checkpoint import Record, pair, subject
from fgr_accel.hub._fold import CannotFoldError, fold_into
from fgr_accel.hub._model_files import check_reload, copy_to_save, holds_weights, probe_for, write_model
from fgr_accel.hub._model_libraries import (
    architecture_of,
    class_names,
    has_adapters,
    library_of,
    preprocessing_of,
    takes_text,
    tokenizer_of,
)
from fgr_accel.reference._changed import ChangedImages

# Where the weights stay the same, nothing is lost when these go.
_REMADE = (*files.WEIGHT_FILES, files.HEAD, files.UNFOLDED, files.DIAGRAM, files.DIGESTS)


def target_folder(folder: Path, model: nn.Module, record: Record) -> Path:
    """Where a save into `folder` goes, which for a recipe's run is its checkpoint. Another model's is refused."""
    if folder.is_file() or folder.suffix == ".safetensors":
        raise ValueError(f"A checkpoint is a folder, but {folder} names a file. Give a folder.")
    if ((nested := files.checkpoint_in(folder)) / files.CONFIG).is_file():
        folder = nested
    present = files.files_in(folder, [files.CONFIG, files.ADAPTER_CONFIG, files.CALIBRATOR, *files.WEIGHT_FILES])
    is_foreign = present and files.CALIBRATOR not in present and not _is_origin(folder, record)
    if is_foreign and (record.origin is not None or not holds_weights(folder, copy_to_save(model))):
        raise ValueError(f"{folder} holds another model or config, which would be replaced. Give another folder.")
    return folder


def write_checkpoint(
    model: nn.Module, calibrator: Calibrator, record: Record, folder: Path, *, fold: bool | None, merge: bool = False
) -> Path | None:
    """Write a model, the calibrator that is paired with it, and their record, as `Calibrated.save` describes.

    `merge` completes the record with the reference, rules and results that the folder has for these two. Without it,
    the save is refused if the record came from this folder and the folder has changed since.
    """
    folder = target_folder(folder, model, record)
    if fold and isinstance(calibrator, ChangedImages):
        pair(model, calibrator := calibrator.for_folding())
        record = replace(record, results=record.results | {"summary": None})  # it describes the other calibrator
    _check_record(model, calibrator, record)
    twin, before = copy_to_save(model), subject(calibrator)
    if has_adapters(unwrap(model)):
        if calibrator.reads_model:
            raise ValueError("This calibrator reads layers that merging renames. Fit it on model.merge_and_unload().")
        calibrator = copy.deepcopy(calibrator)
        calibrator.weights_digest = weights_digest(twin)
    record = _with_inputs(twin, record.rebound(twin, before, subject(calibrator)))

    with files.atomic_files(folder) as (scratch, stale):
        earlier, same_weights = Record.read(folder), holds_weights(folder, twin)
        if _is_origin(folder, record) and not merge:
            _refuse_to_undo(folder.resolve().name, record, earlier)
        if same_weights:
            record = _completed(record, earlier.valid_for(twin, calibrator), merge)
        _write_files(twin, calibrator, record, scratch, fold, earlier.card)

        stale += sorted(set(files.files_in(folder)) - set(files.files_in(scratch)))
        if same_weights and isinstance(calibrator, Folded) and files.UNFOLDED in stale:
            stale.remove(files.UNFOLDED)
        loses_weights = not same_weights and files.files_in(folder, files.WEIGHT_FILES)
        kept = None
        if loses_weights or set(stale) - set(files.matching(stale, _REMADE)):
            kept = _keep_earlier_checkpoint(folder, scratch)
        state = files.state_of(scratch)
    if record.origin is not None and _is_origin(folder, record):
        record.origin.state = state
    return kept


def _is_origin(folder: Path, record: Record) -> bool:
    return record.origin is not None and folder.resolve() == record.origin.folder


def _check_record(model: nn.Module, calibrator: Calibrator, record: Record) -> None:
    if record.reference is not None:
        record.reference.check_model(model)
    if record.rules and calibrator.task == "multilabel":
        raise ValueError("Decision rules are for one class a sample, but this calibrator is multi-label.")
    for rule in record.rules.values():
        if rule.num_classes != calibrator.num_classes or rule.subject not in (None, subject(calibrator)):
            raise ValueError(f"{rule} was not fitted for this model and calibrator. Fit it on their output.")


def _refuse_to_undo(folder: str, record: Record, earlier: Record) -> None:
    """For a save into the folder that the record came from, and that holds `earlier` now."""
    if earlier.results and earlier.origin != record.origin:
        raise ValueError(
            f"Something else has saved into {folder} since this checkpoint was loaded, and this save would undo that. "
            "Run it again, or give another folder."
        )
    if record.results.get("adapted_to") not in (None, earlier.results.get("adapted_to")):
        raise ValueError(f"{folder} is the checkpoint itself, which later traffic will need. Give another folder.")


def _with_inputs(model: Any, record: Record) -> Record:
    """The record with the class names, preprocessing and tokenizer that will be saved."""
    given = record.preprocessing
    if given is not None and takes_text(model):
        raise ValueError("preprocessing= is for images. Give a text model's tokenizer as tokenizer=.")
    stored = given.stored if isinstance(given, Preprocessing) else given
    is_config, is_processor = isinstance(stored, Mapping), hasattr(stored, "save_pretrained")
    suits = {"timm": is_config, "transformers": is_processor, "pytorch": is_config or is_processor}
    if given is not None and not suits[library_of(model)]:
        raise ValueError(
            "preprocessing is an image processor for transformers, and otherwise a data config: a dict of input_size, "
            "mean, std, crop_pct and interpolation."
        )
    labels, tokenizer = record.labels or class_names(model), tokenizer_of(model, record.tokenizer)
    return replace(record, labels=labels, preprocessing=preprocessing_of(model, given), tokenizer=tokenizer)


def _completed(record: Record, earlier: Record, merge: bool) -> Record:
    """The record with what a folder that holds the same weights has for them."""
    trained = np.union1d(record.digests.trained, earlier.digests.trained)
    record = replace(record, digests=replace(record.digests, trained=trained), config=record.config | earlier.config)
    if merge:
        for name in ("reference", "accept", "sets", "diagram"):
            setattr(record, name, getattr(record, name) or getattr(earlier, name))
        record.results = earlier.results | record.results
        if record.has_other_gate:  # a new reference was given
            record.accept = None
        if not len(record.digests.calibrated):
            record.digests = replace(earlier.digests, trained=record.digests.trained)
    return record


def _write_files(
    model: Any, calibrator: Calibrator, record: Record, folder: Path, fold: bool | None, card: str
) -> None:
    """`model` is a copy, which this changes. `card` is the README.md that is being replaced."""
    from fgr_accel.hub._card import card_text

    if calibrator.task == "multilabel":
        mark_multilabel(model)
    preprocessing, input_size = record.preprocessing, record.results.get("input_size")
    if preprocessing is not None:
        input_size = preprocessing.input_size
        if calibrator.reads_model:
            calibrator.check_preprocessing(preprocessing.mean, preprocessing.std, input_size[1:])
    probe = probe_for(model, input_size)
    folded, unfolded_because = isinstance(calibrator, Folded), "it was saved without folding"
    if (fold is not False or not calibrator.foldable) and not folded and calibrator.kind != "none":
        try:
            fold_into(model, calibrator, probe, folder)
            folded = True
        except CannotFoldError as error:
            if fold:
                raise
            unfolded_because = error.reason
    write_model(model, folder, record)
    check_reload(model, folder, probe)

    calibrator.save(folder / files.CALIBRATOR)
    if record.reference is not None:
        record.reference.save(folder / files.REFERENCE)
    for name, rule in record.rules.items():
        rule.save(folder / name)
    if len(record.digests.trained) or len(record.digests.calibrated):
        write_digests(folder / files.DIGESTS, record.digests)
    if record.diagram is not None:
        (folder / files.DIAGRAM).write_bytes(record.diagram)
    border = preprocessing.data_config.get("crop_border_pixels") if library_of(model) == "timm" else None
    results = {"fitted_on": None, "adapted_to": None, "evaluation": None, **_method(calibrator)} | record.results
    results |= {
        "subject": subject(calibrator),
        "weights_file": files.hash_of_files(folder),
        "library": library_of(model),
        "architecture": architecture_of(model),
        "classes": calibrator.num_classes,
        "multilabel": calibrator.task == "multilabel",
        "text": takes_text(model),
        "folded": folded,
        "crop_border_pixels": border,
        "unfolded_because": None if folded or calibrator.kind == "none" else unfolded_because,
        "gives_unfamiliarity": calibrator.gives_unfamiliarity,
        "has_reference": record.reference is not None,
        "decisions": [rule.summary() for rule in record.rules.values()],
    }
    write_json(folder / files.RESULTS, "calibration", dict(sorted(results.items())))
    (folder / files.CARD).write_text(card_text(results, card, record.card, record.metadata), encoding="utf-8")


def _method(calibrator: Calibrator) -> dict[str, Any]:
    """The calibrator as the card names it, such as cord(isotonic(robust)), and whether it keeps every prediction."""

    def name_of(part: Calibrator) -> str:
        if isinstance(part, Folded):
            return "".join(filter(str.isidentifier, part.settings["method"]))
        options = [name for name, value in part.settings.items() if value is True]
        inner = [name_of(child) for child in part.children() if isinstance(child, Calibrator)]
        return part.kind + (f"({', '.join(inner + options)})" if inner or options else "")

    return {"method": name_of(calibrator), "preserves": calibrator.preserves_prediction}


def _keep_earlier_checkpoint(folder: Path, scratch: Path) -> Path:
    """Copy the folder's checkpoint into `scratch`, and return where that copy will be."""
    candidates = (folder / f"replaced-{number}" for number in itertools.count(1))
    kept = next(path for path in candidates if not path.exists())
    (scratch / kept.name).mkdir()
    for name in files.files_in(folder):
        shutil.copyfile(folder / name, scratch / kept.name / name)
    return kept


def what_serves(folder: Path) -> str:
    """A sentence on which libraries give the calibrated probabilities of a saved checkpoint."""
    path = files.checkpoint_in(folder) / files.RESULTS
    if not path.is_file():  # the folder was put together by hand
        return "Plain timm and transformers do not apply its calibrator.safetensors."
    results = read_json(path, "calibration")
    plain = {"timm": "Plain timm and transformers", "transformers": "Plain transformers", "pytorch": "The bare weights"}
    if results["folded"] or results["method"] == "none":
        if border := results.get("crop_border_pixels"):
            return f"Plain timm gives these probabilities only with crop_border_pixels={border} in its transform."
        return f"{plain[results['library']]} will give these probabilities too."
    return (
        f"{plain[results['library']]} will give uncalibrated probabilities, since "
        f"{results.get('unfolded_because', 'it was saved without folding')}. Serve it with fgr_accel.load_calibrated, "
        "`fgr-accel predict` or `fgr-accel export`."
    )
