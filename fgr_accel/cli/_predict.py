"""`fgr-accel predict`."""

import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from fgr_accel._core.classes import fold_case
from fgr_accel._core.inference import to_model
from fgr_accel.calibrators import load_calibrator
from fgr_accel.calibrators._validation import apply_to, full_scores
from fgr_accel.cli._answers import Answers, print_answers, write_answers
from fgr_accel.cli._commands import names_a_calibrator
from fgr_accel.cli._files import Loaded, files_at, load_image, skipped_files
from fgr_accel.cli._predictions_file import load_predictions, refuse_file_flags
from fgr_accel.cli._runner import Runner, running
from fgr_accel.hub import Calibrated, load_calibrated
from fgr_accel.hub._text import takes_text
from fgr_accel.predictions import Predictions


def run(arguments: Namespace) -> None:
    if arguments.top < 1:
        raise ValueError("--top must be at least 1.")
    if arguments.out is not None:
        out = Path(arguments.out)
        if out.suffix.lower() != ".csv" or arguments.json:
            raise ValueError(f"--out writes CSV, so it must end in .csv and cannot go with --json; got {out}.")
        if out.resolve() in [Path(name).resolve() for name in arguments.images]:
            raise ValueError(f"--out would replace the uncalibrated scores in {out}. Give another name.")
    if names_a_calibrator(arguments.checkpoint):
        return _run_on_predictions(arguments)
    refuse_file_flags(arguments)
    unreadable: list[str] = []
    with running(arguments) as runner:
        files = [file for name in arguments.images for file in files_at(Path(name))]
        model = load_calibrated(arguments.checkpoint, revision=arguments.revision).to(runner.device)
        if takes_text(model.model):
            raise ValueError(f"{arguments.checkpoint} classifies text. Load it in Python, with load_calibrated().")
        batches = _answers(model, files, runner, unreadable, with_labels=arguments.out is not None)
        if runner.processes.is_first:
            _emit(batches, model.labels, arguments)
        else:
            list(map(len, batches))
    if unreadable and runner.processes.is_first:
        raise ValueError(skipped_files(unreadable))


def _emit(batches: Iterator[Answers], classes: Sequence[str], arguments: Namespace) -> None:
    if arguments.out is None:
        print_answers(batches, classes, arguments.top, as_json=arguments.json)
    else:
        print(f"Wrote {write_answers(batches, classes, Path(arguments.out)):,} rows to {arguments.out}")


def _run_on_predictions(arguments: Namespace) -> None:
    if len(arguments.images) != 1 or Path(arguments.images[0]).is_dir():
        raise ValueError(
            "A calibrator's file is applied to one predictions file. For images, give the checkpoint's folder."
        )
    calibrator = load_calibrator(arguments.checkpoint)
    multilabel = calibrator.task == "multilabel"
    if multilabel:
        arguments.task = "multilabel"
    predictions = load_predictions(arguments.images[0], arguments, quiet=arguments.out is None, require_labels=False)
    if predictions.task == "multilabel" and not multilabel:
        raise ValueError(f"{arguments.checkpoint} is for one class a row. Fit one with `calibrate --task multilabel`.")
    predictions = _in_fitted_order(predictions, calibrator.class_names)
    log_probs: Any = apply_to(calibrator, predictions).logits
    if multilabel:
        log_probs = torch.nn.functional.logsigmoid(log_probs)
    names = predictions.row_names or [str(row) for row in range(len(predictions))]
    answers = Answers(
        names, log_probs, labels=predictions.labels if (predictions.labels >= 0).any() else None, multilabel=multilabel
    )
    if predictions.domains is not None:
        answers.domains = predictions.domains.astype(str).tolist()
    _emit(iter([answers]), predictions.classes or [str(index) for index in range(log_probs.shape[1])], arguments)


def _in_fitted_order(predictions: Predictions, fitted: list[str] | None) -> Predictions:
    """The columns in the order of the calibrator's classes, if both have names."""
    if fitted is None or predictions.classes is None or predictions.confidences is not None:
        return predictions
    place = {fold_case(name): column for column, name in enumerate(predictions.classes)}
    if sorted(place) != sorted(map(fold_case, fitted)):
        odd = [
            name
            for name in [*fitted, *predictions.classes]
            if fold_case(name) not in place.keys() & map(fold_case, fitted)
        ]
        raise ValueError(
            f"The file's classes are not those that the calibrator was fitted on: {odd[:6]} are in only one of the "
            "two. Rename the columns, or fit a calibrator on these classes."
        )
    order, labels = torch.tensor([place[fold_case(name)] for name in fitted]), predictions.labels
    labels = (
        labels[:, order] if labels.ndim == 2 else torch.where(labels < 0, labels, order.argsort()[labels.clamp_min(0)])
    )
    scores, from_logits = full_scores(predictions)
    fields: dict[str, Any] = {"logits" if from_logits else "probs": scores[:, order], "labels": labels}
    ordered = Predictions(**fields, domains=predictions.domains, classes=fitted, task=predictions.task)
    ordered.row_names = predictions.row_names
    return ordered


def _answers(
    model: Calibrated, files: list[Path], runner: Runner, unreadable: list[str], with_labels: bool
) -> Iterator[Answers]:
    """Each batch's answers. Images in folders that are all named after classes get those as their labels."""
    labels = (
        _labels_from_folders(files, model.labels) if with_labels and model.calibrator.task != "multilabel" else None
    )
    known = {*model.digests.trained.tolist(), *model.digests.calibrated.tolist()} if labels else set()
    transform, seen = model.transform, 0
    results = runner.map(
        lambda batch: (_predict(model, batch, labels), [item._replace(image=None) for item in batch]),
        lambda row: load_image(files[row], transform, with_digest=bool(known)),
        range(len(files)),
    )
    for answers, batch in results:
        unreadable += [item.problem for item in batch if item.problem]
        seen += sum(item.digest in known for item in batch)
        if answers is not None:
            yield answers
    if seen:
        warnings.warn(
            f"The model was trained or calibrated on {seen:,} of these images, so metrics from this file will flatter "
            "it. `fgr-accel measure CHECKPOINT --data FOLDER` leaves them out.",
            stacklevel=2,
        )


def _labels_from_folders(files: Sequence[Path], classes: Sequence[str]) -> dict[Path, int] | None:
    """The class of each folder. Numbers are no evidence, since a model without names numbers its outputs."""
    index = {fold_case(name): place for place, name in enumerate(classes)}
    folders = {file.parent for file in files}
    if len(index) < len(classes) or all(name.isdecimal() for name in classes):
        return None
    if not all(fold_case(folder.name) in index for folder in folders):
        return None
    return {folder: index[fold_case(folder.name)] for folder in folders}


@torch.no_grad()
def _predict(model: Calibrated, batch: list[Loaded], labels: dict[Path, int] | None) -> Answers | None:
    readable = [(item.file, item.image) for item in batch if item.image is not None]
    if not readable:
        return None
    files, inputs = zip(*readable, strict=True)
    output = model.calibrator.run(model.model, to_model(torch.stack(inputs), model))
    log_probs = output.log_probs.cpu()
    if (broken := log_probs.isnan().any(1)).any():
        file = files[int(broken.int().argmax())]
        raise ValueError(f"The model gives NaN for {file}. Its weights are damaged, or its training diverged.")
    return Answers(
        [str(file) for file in files],
        log_probs,
        labels=None if labels is None else torch.tensor([labels[file.parent] for file in files]),
        unfamiliarity=None if output.unfamiliarity is None else output.unfamiliarity.cpu(),
        accepted=None if model.accept is None else model.accept(log_probs),
        sets=None if model.sets is None else model.sets(log_probs),
        multilabel=model.calibrator.task == "multilabel",
    )
