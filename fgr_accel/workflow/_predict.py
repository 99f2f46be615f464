"""A model's answers for every image of some folders, or a stored calibrator's or rule's for a predictions file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fgr_accel._core.arrays import IGNORE
from fgr_accel._core.classes import find_classes
from fgr_accel._core.files import StrPath, read_tensors
from fgr_accel.calibrators import load_calibrator
from fgr_accel.calibrators._validation import apply_to
from fgr_accel.decisions import AcceptThreshold, PredictionSets
from fgr_accel.hub import Calibrated, Decided
from fgr_accel.predictions import Predictions
from fgr_accel.predictions._predictions import in_class_order
from fgr_accel.workflow._loaders import ImageLoader, Selection, skipped_files
from fgr_accel.workflow._threshold import log_scores


class Answers(NamedTuple):
    """For one batch: the `predictions` with their `row_names` and `classes`, and what was `decided`."""

    predictions: Predictions
    decided: Decided


def answers_for_images(
    model: Calibrated, loader: ImageLoader, label_of: dict[Path, int], unreadable: list[str]
) -> Iterator[Answers]:
    """Every file in order, copies and seen images too. `unreadable` gets a message for each that is skipped.

    `label_of` has the label of each folder, or is empty. An image that the model has seen, or that is a copy of an
    earlier one, gets no label, so that it does not count when the file is measured.
    """
    files = [loader.images.file(row) for row in range(len(loader.images))]
    task, classes = model.calibrator.task, model.labels
    loader.hashes, selection = bool(label_of), Selection(model.digests)
    for items, decided in loader._map_rows(model.decide, range(len(files))):
        unreadable += [item.problem for item in items if item.problem]
        if decided is not None:
            items = [item for item in items if not item.problem]
            labels = torch.full(decided.probabilities.shape if task == "multilabel" else (len(items),), IGNORE)
            for position, item in enumerate(items):
                if label_of and selection.admits(item.digest):
                    labels[position] = label_of[files[item.row].parent]
            names = [str(files[item.row] or loader.images.name(item.row)) for item in items]
            predictions = Predictions(
                probs=decided.probabilities, labels=labels, classes=classes, task=task, row_names=names
            )
            yield Answers(predictions, decided)
    if len(unreadable) == len(files):
        raise ValueError(skipped_files(unreadable))


def labels_of_folders(model: Calibrated, loader: ImageLoader) -> dict[Path, int]:
    """The class of each folder of images, if all are named after classes and no metadata file overrules them.

    Numbers are no evidence, since a model without names numbers its outputs.
    """
    files, classes = map(loader.images.file, range(len(loader.images))), model.labels
    folders = sorted({file.parent for file in files if file is not None})
    places = {place for folder in folders for place in (folder, folder.parent)}
    has_metadata = any(any(place.glob("metadata.*")) for place in places)
    if model.calibrator.task == "multilabel" or has_metadata or all(name.isdecimal() for name in classes):
        return {}
    names = sorted({folder.name for folder in folders})
    output_of = dict(zip(names, find_classes(names, classes), strict=True))
    return {} if None in output_of.values() else {folder: output_of[folder.name] for folder in folders}  # type: ignore[misc]


def load_stored(path: StrPath) -> Any:
    """The calibrator or decision rule in a file, by its header. None for any other path."""
    if not Path(path).is_file() or Path(path).suffix != ".safetensors":
        return None
    header = read_tensors(path)[1]
    if header.get("format") == "fgr-accel/decision":
        return (AcceptThreshold if header.get("kind") == AcceptThreshold.kind else PredictionSets).load(path)
    return load_calibrator(path) if header.get("format") == "fgr-accel/calibrator" else None


def answers_for_predictions(stored: Any, predictions: Predictions) -> Answers:
    """`stored` is from `load_stored`."""
    names, decisions = predictions.row_names or [str(row) for row in range(len(predictions))], {}
    predictions = in_class_order(predictions, stored.class_names)
    if isinstance(stored, AcceptThreshold | PredictionSets):
        decisions["accepted" if isinstance(stored, AcceptThreshold) else "sets"] = stored(log_scores(predictions))
    else:
        predictions = apply_to(stored, predictions)
    logits = log_scores(predictions)
    predictions.row_names = names
    return Answers(
        predictions, Decided(logits.sigmoid() if predictions.task == "multilabel" else logits.softmax(1), **decisions)
    )
