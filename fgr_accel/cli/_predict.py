"""`fgr-accel predict`."""

import json
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fgr_accel._core.text import printable
from fgr_accel.cli._inputs import open_data, open_model, open_predictions
from fgr_accel.predictions._writing import write_csv
from fgr_accel.workflow._loaders import skipped_files
from fgr_accel.workflow._models import as_calibrated
from fgr_accel.workflow._predict import (
    Answers,
    answers_for_images,
    answers_for_predictions,
    labels_of_folders,
    load_stored,
)


def run_predict(arguments: Namespace) -> None:
    out = None if arguments.out is None else Path(arguments.out)
    if arguments.top < 1:
        raise ValueError("--top must be at least 1.")
    if out is not None and (out.suffix.lower() != ".csv" or arguments.json):
        raise ValueError(f"--out writes CSV, so it must end in .csv and cannot go with --json; got {out}.")
    if out is not None and out.resolve() in [Path(name).resolve() for name in arguments.images]:
        raise ValueError(f"--out would replace the uncalibrated scores in {out}. Give another name.")
    unreadable: list[str] = []
    batches: Iterable[Answers]
    if (stored := load_stored(arguments.checkpoint)) is not None:
        if len(arguments.images) != 1 or Path(arguments.images[0]).is_dir():
            raise ValueError(
                "A calibrator or a rule is applied to one predictions file. For images, give a checkpoint."
            )
        task = {"task": "multilabel"} if getattr(stored, "task", None) == "multilabel" else {}
        predictions = open_predictions(arguments.images[0], arguments, quiet=out is None, require_labels=False, **task)
        batches, labelled = [answers_for_predictions(stored, predictions)], bool((predictions.labels >= 0).any())
    else:
        model = as_calibrated(open_model(arguments.checkpoint, arguments))
        images = open_data(arguments.images, model, arguments, labelled=False, is_main_data=False)
        label_of = {} if out is None else labels_of_folders(model, images)
        batches, labelled = answers_for_images(model, images, label_of, unreadable), bool(label_of)
    if out is not None and arguments.processes.is_first:
        rows = write_csv(out, ((each.predictions, _columns(each)) for each in batches), labelled=labelled)
        print(f"Wrote {rows:,} rows to {out}")
    else:
        for answers in batches:
            _print(answers, arguments.top, arguments.json)
    if unreadable and arguments.processes.is_first:
        raise ValueError(skipped_files(unreadable))


def _classes(answers: Answers) -> list[str]:
    return answers.predictions.classes or [str(index) for index in range(answers.decided.probabilities.shape[1])]


def _columns(answers: Answers) -> dict[str, list[Any]]:
    """What only some checkpoints give, with a value for each image."""
    decided, classes = answers.decided, _classes(answers)
    tensors = {"unfamiliarity": decided.unfamiliarity, "familiar": decided.familiar, "accept": decided.accepted}
    columns = {name: values.tolist() for name, values in tensors.items() if values is not None}
    if decided.accepted is not None:
        columns["answer"] = decided.answers or []
    if decided.sets is not None:
        orders = decided.probabilities.argsort(dim=1, descending=True, stable=True)
        members = (order[chosen[order]].tolist() for order, chosen in zip(orders, decided.sets, strict=True))
        columns["set"] = [[classes[index] for index in indices] for indices in members]
    return columns


def _print(answers: Answers, top: int, as_json: bool) -> None:
    classes, columns, words = _classes(answers), _columns(answers), answers.decided.answers
    for row, (name, probs) in enumerate(
        zip(answers.predictions.row_names or (), answers.decided.probabilities, strict=True)
    ):
        present = int((probs > 0.5).sum()) if answers.predictions.task == "multilabel" else 0
        best = probs.topk(min(max(top, present), len(classes)))
        pairs = list(zip(best.indices.tolist(), best.values.tolist(), strict=True))
        extras = {key: values[row] for key, values in columns.items()}
        if as_json:
            entries = [{"label": classes[k], "index": k, "confidence": p} for k, p in pairs]
            print(json.dumps({"image": name, "top": entries} | extras))
            continue
        cells = [name, *(cell for k, p in pairs for cell in (classes[k], f"{p:.1%}"))]
        if words is not None:
            cells.append(words[row])
        if "set" in extras:
            cells.append(f"{{{', '.join(extras['set'])}}}")
        print("\t".join(map(printable, cells)))
