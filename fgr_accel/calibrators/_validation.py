"""A calibrator's output on rows that it was not fitted on."""

import copy

import torch

from fgr_accel._core.arrays import IGNORE
from fgr_accel.calibrators._base import Calibrator
from fgr_accel.calibrators._tensors import as_logits, fold_numbers
from fgr_accel.metrics import scores_of
from fgr_accel.predictions import Predictions


def fit_on(calibrator: Calibrator, predictions: Predictions) -> Calibrator:
    matrix, from_logits = full_scores(predictions)
    calibrator._check_logits_suffice()
    return calibrator.fit(matrix, predictions.labels, from_logits=from_logits, domains=predictions.domains)


def apply_to(calibrator: Calibrator, predictions: Predictions) -> Predictions:
    matrix, from_logits = full_scores(predictions)
    calibrator._check_form(from_logits)
    return _with_logits(predictions, calibrator(as_logits(matrix, from_logits)))


def cross_validate(calibrator: Calibrator, predictions: Predictions, folds: int = 5, seed: int = 0) -> Predictions:
    """The predictions, each row calibrated by a copy of `calibrator` that was fitted on the other folds.

    Folds keep the classes' shares. The result's logits are log-probabilities; `calibrator` itself is not changed.
    """
    matrix, _ = full_scores(predictions)
    rows = int((predictions.labels != IGNORE).sum())
    if not 2 <= folds <= rows:
        raise ValueError(
            f"Cross-validation needs 2 folds or more, and a labelled row for each; got {folds} and {rows}."
        )
    numbers = fold_numbers(predictions.labels, folds, seed)
    result = torch.empty_like(matrix, dtype=torch.promote_types(matrix.dtype, torch.float32))
    for held in (numbers == fold for fold in range(folds)):
        fitted = fit_on(copy.deepcopy(calibrator), predictions[~held])
        result[held] = fitted(as_logits(matrix[held], predictions.logits is not None))
    return _with_logits(predictions, result)


def full_scores(predictions: Predictions) -> tuple[torch.Tensor, bool]:
    if predictions.confidences is not None:
        raise ValueError("A calibrator needs every class's score, but these predictions hold the top class's alone.")
    return scores_of(predictions)


def _with_logits(predictions: Predictions, logits: torch.Tensor) -> Predictions:
    return Predictions(
        logits=logits, labels=predictions.labels, domains=predictions.domains, classes=predictions.classes
    )
