"""Fits decision rules for a model as it is served."""

import warnings

import torch
from torch import Tensor

from fgr_accel._core.inference import Outputs
from fgr_accel.calibrators._validation import apply_to, full_scores
from fgr_accel.decisions import AcceptThreshold, PredictionSets
from fgr_accel.decisions._base import Decision
from fgr_accel.hub import Calibrated
from fgr_accel.hub._checkpoint import GATE, subject
from fgr_accel.predictions import Predictions
from fgr_accel.predictions._predictions import in_class_order
from fgr_accel.workflow._images import Source, open_images
from fgr_accel.workflow._models import Model, as_calibrated

_MULTILABEL = "Decision rules are for one class a sample, but this task is multi-label."


def threshold(
    model: Model,
    images: Source | Predictions,
    *,
    precision: float | None = None,
    delta: float = 0.1,
    coverage: float | None = None,
    per_class: bool = False,
    calibrated: bool | None = None,
    device: str | torch.device | None = None,
) -> Calibrated:
    """Fit a rule that accepts predictions at a guaranteed precision, or one that gives sets of classes.

    If the model has a reference, an unfamiliar image is never accepted, and the guarantee is for that joint rule.
    Images in a folder `_none` belong to no class, and count as wrong if they are accepted; sets leave them out.

    Args:
        model: A `Calibrated`, or a model in any other form that `calibrate` takes. It is not changed.
        images: Labelled random images of the traffic, as for `open_images`. Those that the model was trained or
            calibrated on are left out. Or the model's `Predictions` on such samples, as for a text model.
        precision: The least share of accepted predictions that must be right. Default: 0.95, without `coverage`.
        delta: The probability that this guarantee fails.
        coverage: How often a set must hold the true class.
        per_class: Keep that coverage within each class.
        calibrated: For `Predictions`, whether they are those with the calibrator or those without it.
        device: Where to run, as for `calibrate`.

    Returns:
        A new `Calibrated` on the same weights, with `accept`, `sets` or both. It keeps any rule of the other kind.

    Raises:
        ValueError: If the labels cannot show the precision. The message says how many would.

    Examples:
        >>> images, labels = torch.randn(900, 8), torch.arange(900) % 2
        >>> images[:, 0] += 3 * labels - 1.5
        >>> model = torch.nn.Linear(8, 1)
        >>> _ = model.load_state_dict({"weight": 3 * torch.eye(1, 8), "bias": torch.zeros(1)})
        >>> threshold(model, [(images, labels)], precision=0.95).decide(2 * torch.eye(2, 8)).accepted.tolist()
        [True, False]
    """
    rules = new_rules(precision=precision, delta=delta, coverage=coverage, per_class=per_class)
    served = as_calibrated(model, device)
    if served.calibrator.task == "multilabel":
        raise ValueError(_MULTILABEL)
    record = served._current_record()
    if not record.results.get("adapted_to"):  # how the calibrator was chosen has been said, and its results stay
        record.results = {key: value for key, value in record.results.items() if key != "summary"}
    if record.has_other_gate:
        record.accept = None
    served = Calibrated._of(served.model, served.calibrator, record)
    if isinstance(images, Predictions):
        if record.gate is not None:
            raise ValueError(
                "This model never accepts an unfamiliar image, so its rules are fitted on images. Give those."
            )
        fit_rules_on(rules, _as_served(images, served, calibrated))
    else:
        loader = open_images(images, served, no_class=True)
        outputs = Outputs.joined(served._run(loader))
        if outputs.labels is None or outputs.log_probs is None:
            raise ValueError("These batches have no labels. Give each as (images, labels).")
        _fit_rules(rules, outputs.log_probs, outputs.labels, outputs.recorded.get("familiar"))
        record.labels = loader.classes or record.labels
    for rule in rules:
        rule.subject = subject(served.calibrator)
        if rule.joint:
            rule.measured[GATE] = record.gate
        setattr(record, rule.kind, rule)
    return served


def new_rules(
    *, precision: float | None = None, delta: float = 0.1, coverage: float | None = None, per_class: bool = False
) -> list[Decision]:
    """The rules that these arguments of `threshold` ask for, not yet fitted."""
    if per_class and coverage is None:
        raise ValueError("--per-class is about sets of classes. Give --coverage too, such as 0.9.")
    rules: list[Decision] = []
    if precision is not None or coverage is None:
        rules.append(AcceptThreshold(0.95 if precision is None else precision, delta))
    if coverage is not None:
        rules.append(PredictionSets(coverage, per_class))
    return rules


def fit_rules_on(rules: list[Decision], predictions: Predictions) -> None:
    """Fit the rules on scores as they will be served."""
    if predictions.task == "multilabel":
        raise ValueError(_MULTILABEL)
    _fit_rules(rules, log_scores(predictions), predictions.labels, None)


def log_scores(predictions: Predictions) -> Tensor:
    """Logits [N, K], whichever form the predictions have."""
    scores, from_logits = full_scores(predictions)
    return scores if from_logits else scores.log()


def _fit_rules(rules: list[Decision], logits: Tensor, labels: Tensor, familiar: Tensor | None) -> None:
    for rule in rules:
        is_accept = isinstance(rule, AcceptThreshold)
        with warnings.catch_warnings(action="ignore" if is_accept else None):  # its warning becomes an error
            rule.fit(logits, labels, familiar=familiar)
        if isinstance(rule, AcceptThreshold) and not rule.reachable:
            raise ValueError(rule.summary())


def _as_served(predictions: Predictions, model: Calibrated, calibrated: bool | None) -> Predictions:
    predictions = in_class_order(predictions, model._record.labels)
    if calibrated is None and model.calibrator.kind not in ("none", "folded"):
        raise ValueError(
            "Predictions do not say whether the model's calibrator has been applied to them. Give --calibrated if they "
            "come from this checkpoint as it is served, and --no-calibrated if they come from the model before it was "
            "calibrated; in Python, calibrated=True or False."
        )
    return predictions if calibrated else apply_to(model.calibrator, predictions)
