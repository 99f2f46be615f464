"""Choosing among models by their calibration across domains."""

from collections.abc import Mapping
from typing import NamedTuple

from fgr_accel.calibrators._isotonic import Isotonic
from fgr_accel.calibrators._validation import apply_to, fit_on
from fgr_accel.metrics import accuracy, ece
from fgr_accel.metrics._measure import by_domain
from fgr_accel.metrics._table import Table
from fgr_accel.predictions import Predictions


class Selection(NamedTuple):
    name: str
    figures: dict[str, dict[str, float]]  # each candidate's `accuracy` and `mean_ece`


def select_model(candidates: Mapping[str, Predictions], min_accuracy: float, *, recalibrate: bool = True) -> Selection:
    """Of the models that are accurate enough, the one with the lowest mean ECE over the domains (arXiv 2102.10395).

    A model that is calibrated in every training domain at once cannot rely on what differs between them.

    Args:
        candidates: each model's predictions on held-out rows of the training domains.
        min_accuracy: the floor, as a fraction, on the pooled accuracy. Without it a constant predictor would win.
        recalibrate: first fit `Isotonic` to each model's pooled rows, so that only what no single map can mend counts.

    Returns:
        The `name` of the choice, and as `figures` every candidate's `accuracy` and `mean_ece`. A tie goes to the
        more accurate model.
    """
    if not 0 <= min_accuracy <= 1 or not candidates:
        raise ValueError(f"Give at least one candidate, and min_accuracy as a fraction; got {min_accuracy!r}.")
    figures = {}
    for name, predictions in candidates.items():
        if recalibrate:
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
