"""`fgr-accel calibrate` for other class shares than those of the labelled rows."""

import copy
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fgr_accel._core.classes import match_classes
from fgr_accel.calibrators import Calibrator, PriorShift
from fgr_accel.calibrators._validation import full_scores
from fgr_accel.cli._predictions_file import load_predictions
from fgr_accel.predictions import Predictions


def check_prior_flags(arguments: Namespace) -> None:
    """Either flag sets the method."""
    if arguments.prevalence is None and arguments.unlabelled is None:
        if arguments.method == "prior_shift":
            raise ValueError("prior_shift needs the class shares in use. Give --prevalence or --unlabelled.")
        return
    if arguments.method not in ("auto", "prior_shift") or arguments.cord:
        raise ValueError("--prevalence and --unlabelled fit a prior shift. Leave out --method and --cord.")
    if arguments.task == "multilabel":
        raise ValueError(
            "--prevalence and --unlabelled are for one class a row. Calibrate each label as a file of its own."
        )
    PriorShift(arguments.prevalence)  # it refuses bad shares before any model runs
    arguments.method = "prior_shift"


def unlabelled_scores(arguments: Namespace, labelled: Predictions) -> Tensor:
    """The scores in the file of --unlabelled, in the form and the class order of `labelled`."""
    flags = copy.copy(arguments)
    flags.label_column = flags.true_labels = flags.domain_column = None
    other = load_predictions(arguments.unlabelled, flags, require_labels=False)
    (scores, from_logits), wanted = full_scores(other), full_scores(labelled)[1]
    if from_logits != wanted:
        scores = scores.softmax(1) if from_logits else scores.log()
    if labelled.classes is not None and other.classes is not None:
        scores = scores[:, match_classes(labelled.classes, other.classes, scores.shape[1]).outputs]
    return scores


def fit_prior_shift(predictions: Predictions, prevalence: Any, unlabelled: Tensor | None) -> Calibrator:
    from fgr_accel.report._markdown import printable

    scores, from_logits = full_scores(predictions)
    calibrator = PriorShift(prevalence).fit(scores, predictions.labels, from_logits=from_logits, unlabelled=unlabelled)
    counts = predictions.labels[predictions.labelled].bincount(minlength=scores.shape[1])
    how = "as given" if unlabelled is None else f"as estimated from {len(unlabelled):,} unlabelled rows"
    lines = [
        f"The labelled rows have the class shares {describe_shares(counts / counts.sum(), predictions.classes)}.",
        f"Fitted prior_shift for {describe_shares(calibrator.prevalence, predictions.classes)}, {how}.",
        "That holds if each class looks as it did. Nothing was measured, as no labelled rows have the new shares.",
    ]
    print(*map(printable, lines), sep="\n")
    return calibrator


def describe_shares(shares: Any, classes: Sequence[str] | None) -> str:
    """The largest eight, in the order of the classes."""
    shown = sorted(shares.argsort(descending=True)[:8].tolist())
    parts = [f"{f'class {k}' if classes is None else classes[k]} {100 * float(shares[k]):.3g}%" for k in shown]
    return ", ".join(parts + ["..."] * (len(shown) < len(shares)))
