"""Calibrators on `Predictions`: fitting, applying, cross-validating, and choosing a model by the result."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fgr_accel._core.arrays import IGNORE, Array
from fgr_accel._core.classes import trusting_labels
from fgr_accel.calibrators._base import Calibrator
from fgr_accel.calibrators._nonparametric import Isotonic
from fgr_accel.calibrators._on_images import logits_are_not_enough
from fgr_accel.calibrators._rows import matching_rows
from fgr_accel.calibrators._tensors import fold_numbers
from fgr_accel.metrics import accuracy, ece
from fgr_accel.metrics._measure import by_domain
from fgr_accel.metrics._table import Table
from fgr_accel.predictions import Predictions
from fgr_accel.predictions._collect import as_task_logits
from fgr_accel.predictions._predictions import scores_of


def fit_on(calibrator: Calibrator, predictions: Predictions) -> Calibrator:
    """Fit `calibrator` on the scores, labels and domains of `predictions`, and return it."""
    matrix, from_logits = full_scores(predictions)
    if calibrator.needs_images:
        raise logits_are_not_enough(calibrator)
    _require_same_task(calibrator, predictions)
    return calibrator.fit(matrix, predictions.labels, from_logits=from_logits, domains=predictions.domains)


def apply_to(calibrator: Calibrator, predictions: Predictions) -> Predictions:
    """The predictions, with the calibrated log-probabilities as their logits."""
    _require_same_task(calibrator, predictions)
    return _with_logits(predictions, log_probabilities(calibrator, *full_scores(predictions)))


def was_fitted_on(calibrator: Calibrator, predictions: Predictions) -> Array:
    """A mask [N] of the samples whose very scores `calibrator` was fitted on. A loaded calibrator knows of none."""
    if predictions.confidences is not None:
        return np.zeros(len(predictions), bool)
    return matching_rows(calibrator._fitted_rows, full_scores(predictions)[0])


def cross_validate(calibrator: Calibrator, predictions: Predictions, folds: int = 5, seed: int = 0) -> Predictions:
    """Calibrate each sample with a copy of a calibrator that was fitted on the other folds.

    Args:
        calibrator: any calibrator that is fitted on logits. It is not changed.
        predictions: logits or probabilities [N, K], with their labels.
        folds: the number of folds. Each has about the same class prevalence.
        seed: seeds the division into folds.

    Returns:
        The same samples, with the calibrated log-probabilities [N, K] as their logits; for several labels, log-odds.

    Examples:
        >>> from fgr_accel.calibrators import TemperatureScaling
        >>> predictions = Predictions(logits=[[4.0, 0.0]] * 20, labels=[0, 0, 0, 1] * 5)
        >>> cross_validate(TemperatureScaling(), predictions).logits[0].exp()
        tensor([0.7500, 0.2500], dtype=torch.float64)
    """
    held_out = fold_masks(predictions.labels, folds, seed)
    fitted = (fit_on(copy.deepcopy(calibrator), predictions[~held]) for held in held_out)
    return apply_by_fold(fitted, predictions, held_out)[1]


def apply_by_fold(
    fitted: Iterable[Calibrator], predictions: Predictions, held_out: list[Tensor]
) -> tuple[Predictions, Predictions]:
    """The samples that the masks `held_out` cover, as they are and after each fold's own calibrator."""
    matrix, from_logits = full_scores(predictions)
    used = torch.stack(held_out).any(0)
    before = predictions if used.all() else predictions[used]
    after = matrix.new_empty(len(before), matrix.shape[1], dtype=torch.promote_types(matrix.dtype, torch.float32))
    for held, calibrator in zip(held_out, fitted, strict=True):
        after[held[used]] = log_probabilities(calibrator, matrix[held], from_logits)
    return before, _with_logits(before, after)


def fold_masks(labels: Tensor, folds: int, seed: int = 0) -> list[Tensor]:
    """For each fold, a mask [N] of the samples that it holds out."""
    if labels.ndim == 2:  # several labels: the samples with the rarest one, and so on, are spread evenly
        present = labels == 1
        rarest = torch.where(present, present.sum(0), len(labels) + 1).argmin(1)
        labels = rarest.masked_fill((labels == IGNORE).all(1), IGNORE)
    rows = int((labels != IGNORE).sum())
    if not 2 <= folds <= rows:
        raise ValueError(
            f"Cross-validation needs 2 folds or more, and a labelled sample for each; got {folds} and {rows}."
        )
    numbers = fold_numbers(labels, folds, seed)
    return [numbers == fold for fold in range(folds)]


def log_probabilities(calibrator: Calibrator, scores: Tensor, from_logits: bool) -> Tensor:
    """The calibrated log-probabilities of checked logits or probabilities [N, K]."""
    with torch.no_grad():
        return calibrator(calibrator._as_logits(scores, from_logits))


def full_scores(predictions: Predictions) -> tuple[Tensor, bool]:
    """The scores [N, K], and whether they are logits."""
    if predictions.confidences is not None:
        raise ValueError("A calibrator needs every class's score, but these predictions hold the top class's alone.")
    return scores_of(predictions)


def _with_logits(predictions: Predictions, log_probs: Tensor) -> Predictions:
    """The same samples with a calibrator's output as their scores."""
    rows: dict[str, Any] = {name: getattr(predictions, name) for name in ("labels", "domains", "classes", "task")}
    return Predictions(logits=as_task_logits(log_probs, predictions.task), **rows)


def _require_same_task(calibrator: Calibrator, predictions: Predictions) -> None:
    if predictions.task == "multilabel" and calibrator.task != "multilabel":
        raise ValueError(
            f"These predictions are multi-label, but {type(calibrator).__name__} gives each sample one distribution. "
            'Use PlattScaling(task="multilabel").'
        )
    if calibrator.task == "multilabel" and predictions.task != "multilabel":
        raise ValueError('This calibrator is multi-label. Give the predictions task="multilabel" too.')


class Selection(NamedTuple):
    name: str
    figures: dict[str, dict[str, float]]  # each candidate's `accuracy` and `mean_ece`


def select_model(candidates: Mapping[str, Predictions], min_accuracy: float, *, recalibrate: bool = True) -> Selection:
    """Of the models that are accurate enough, the one with the lowest mean ECE over the domains (arXiv 2102.10395).

    A model that is calibrated in every training domain at once cannot rely on what differs between them.

    Args:
        candidates: each model's predictions on held-out samples of the training domains.
        min_accuracy: the floor, as a fraction, on the pooled accuracy. Without it a constant predictor would win.
        recalibrate: first fit `Isotonic` to each model's pooled samples, so that only what no single map can mend
            counts.

    Returns:
        The `name` of the choice, and as `figures` every candidate's `accuracy` and `mean_ece`. A tie goes to the
        more accurate model.
    """
    if not 0 <= min_accuracy <= 1 or not candidates:
        raise ValueError(f"Give at least one candidate, and min_accuracy as a fraction; got {min_accuracy!r}.")
    figures = {}
    for name, predictions in candidates.items():
        if recalibrate:
            with trusting_labels():  # one candidate that is mostly wrong must not stop the comparison
                predictions = apply_to(fit_on(Isotonic(), predictions), predictions)
        errors = [ece(**Table.of(part).top) for _, part in by_domain(predictions)]
        figures[name] = {"accuracy": accuracy(**Table.of(predictions).top), "mean_ece": sum(errors) / len(errors)}
    eligible = [name for name in figures if figures[name]["accuracy"] >= min_accuracy]
    if not eligible:
        best = max(entry["accuracy"] for entry in figures.values())
        raise ValueError(
            f"No candidate reaches an accuracy of {min_accuracy:g}; the best has {best:.4f}. Lower the floor."
        )
    return Selection(min(eligible, key=lambda name: (figures[name]["mean_ece"], -figures[name]["accuracy"])), figures)
