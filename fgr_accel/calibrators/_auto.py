"""Compares calibrators on held-out samples, and chooses one: the method `auto`.

Temperature scaling is the default. Another method must beat it by more than noise, and lose no accuracy.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fgr_accel._core.arrays import IGNORE
from fgr_accel.calibrators import _rows
from fgr_accel.calibrators._base import Calibrator
from fgr_accel.calibrators._linear import SeparableWarning
from fgr_accel.calibrators._registry import CalibratorInfo, calibrator_info, list_calibrators
from fgr_accel.calibrators._tensors import as_logits
from fgr_accel.calibrators._validation import apply_by_fold, fit_on, fold_masks, full_scores, log_probabilities
from fgr_accel.metrics import ece
from fgr_accel.predictions import Predictions

_NONE, _DEFAULT = calibrator_info("none"), calibrator_info("temperature")
# What a fit learns about confidence, it learns from the misclassified samples. With fewer than this, a method that is
# simply more confident wins on every held-out sample, and no test can show its risk.
_MIN_ERRORS = 10
_CONFIDENCE_LEVEL = 0.95
_MIN_RELATIVE_GAIN = 0.001
# From this many scores on, `auto` runs only as many folds as it takes to hold out enough samples.
_MANY_SCORES, _ENOUGH_ROWS = 1_000_000, 10_000


@dataclass(eq=False)
class Trial:
    """One calibrator's results on the held-out samples. Each list has an entry for each fold."""

    info: CalibratorInfo
    fitted: list[Calibrator] = field(default_factory=list)
    fold_losses: list[Tensor] = field(default_factory=list)
    confidences: list[Tensor] = field(default_factory=list)
    correct: list[Tensor] = field(default_factory=list)

    @property
    def losses(self) -> Tensor:
        """The NLL of each held-out sample, apart from the extreme samples that no fit uses."""
        return torch.cat(self.fold_losses)

    @property
    def nll(self) -> float:
        return float(self.losses.mean())

    @property
    def ece(self) -> float:
        return ece(confidence=torch.cat(self.confidences), correct=torch.cat(self.correct))

    def gain_over(self, other: "Trial") -> tuple[float, float]:
        """By how much the mean NLL is lower than that of `other`, and the standard error of that paired difference."""
        gains = other.losses - self.losses
        if len(gains) < 2:
            return float(gains.mean()), math.inf
        return float(gains.mean()), float(gains.std()) / math.sqrt(len(gains))


@dataclass
class Comparison:
    """The result of `compare_calibrators`.

    Attributes:
        predictions: all the samples.
        held_out: a mask [N] for each fold that was run.
        trials: a trial for each candidate, after that of no calibrator.
        chosen: the trial of the method to use.
        reason: why `auto` chose it, as a sentence. It is empty if the method was given.
    """

    predictions: Predictions
    held_out: list[Tensor]
    trials: list[Trial]
    chosen: Trial
    reason: str = ""

    @property
    def default(self) -> Trial:
        """The trial of temperature scaling, if `auto` chose."""
        return self.trials[1]

    def before_and_after(self) -> tuple[Predictions, Predictions]:
        """The held-out samples without the chosen calibrator and with it."""
        return apply_by_fold(self.chosen.fitted, self.predictions, self.held_out)

    def fit(self) -> Calibrator:
        """The chosen calibrator, fitted on all the samples."""
        with warnings.catch_warnings():
            if self.reason:  # `auto` has measured that very fit on held-out samples, and the user did not ask for it
                warnings.simplefilter("ignore", SeparableWarning)
            return fit_on(self.chosen.info.create(), self.predictions)


def compare_calibrators(
    predictions: Predictions,
    method: CalibratorInfo | None = None,
    *,
    folds: int = 5,
    cord: bool = False,
    foldable: bool = False,
    progress: bool = False,
) -> Comparison:
    """Cross-validate one method, or all that suit the size of the data, beside no calibrator.

    Args:
        predictions: logits or probabilities [N, K], with their labels.
        method: the method to use. None chooses one.
        folds: the number of cross-validation folds.
        cord: wrap each method in `CORD`.
        foldable: choose only among methods that can be merged into a model's head.
        progress: whether to show a progress bar.
    """
    matrix, from_logits = full_scores(predictions)
    labelled = predictions.labels != IGNORE
    rows, classes = int(labelled.sum()), matrix.shape[1]
    (method or _DEFAULT).create().check_size(rows, classes)
    held_out = fold_masks(predictions.labels, folds)
    errors = int((matrix.argmax(1) != predictions.labels)[labelled].sum())
    if method is None:
        candidates = [info for info in _candidates(rows, classes, errors) if info.foldable or not foldable]
        if rows * classes >= _MANY_SCORES:
            held_out = held_out[: math.ceil(_ENOUGH_ROWS * folds / rows)]
    else:
        candidates = [] if method is _NONE else [method]
    if cord:
        candidates = [info.with_cord() for info in candidates]
    trials = [Trial(info) for info in [_NONE, *candidates]]
    _run_trials(trials, predictions, held_out, progress)
    if method is not None:
        return Comparison(predictions, held_out, trials, trials[-1])
    chosen, reason = _choose(trials, errors, _sharpens(trials[1], matrix[:1000], from_logits))
    return Comparison(predictions, held_out, trials, chosen, reason)


def _candidates(rows: int, classes: int, errors: int) -> list[CalibratorInfo]:
    """Temperature scaling, and then the other methods that the samples can support."""
    if errors < _MIN_ERRORS:
        return [_DEFAULT]
    others = [info for info in map(calibrator_info, list_calibrators()) if info not in (_NONE, _DEFAULT)]
    return [_DEFAULT, *(info for info in others if info.auto is not None and info.auto(rows, classes))]


def _run_trials(trials: Sequence[Trial], predictions: Predictions, held_out: list[Tensor], progress: bool) -> None:
    from tqdm.auto import tqdm

    matrix, from_logits = full_scores(predictions)
    labelled = predictions.labels != IGNORE
    ordinary = _ordinary_rows(matrix, predictions.labels, from_logits)
    bar = tqdm(
        total=len(held_out) * len(trials), desc="Cross-validating", unit="fit", disable=not progress, leave=False
    )
    with bar, warnings.catch_warnings(action="ignore"):  # the final fit gives the warnings that matter
        for held in held_out:
            fitting, scored = predictions[~held], held & labelled
            scores, labels = matrix[scored], predictions.labels[scored]
            for trial in trials:
                bar.set_postfix_str(trial.info.name)
                calibrator = fit_on(trial.info.create(), fitting)
                log_probs = log_probabilities(calibrator, scores, from_logits)
                top = log_probs.max(1)
                trial.fitted.append(calibrator)
                trial.fold_losses.append(-log_probs.gather(1, labels[:, None])[ordinary[scored], 0].double())
                trial.confidences.append(top.values.exp().clamp_max(1))
                trial.correct.append(top.indices == labels)
                bar.update()


def _ordinary_rows(matrix: Tensor, labels: Tensor, from_logits: bool) -> Tensor:
    """A mask [N] of the labelled samples that a fit on all samples would use."""
    labelled = labels != IGNORE
    if not labelled.all():
        matrix, labels = matrix[labelled], labels[labelled]
    if not from_logits and _rows.estimate_zero_logit(matrix, labels) is not None:
        return labelled
    return labelled.masked_scatter(labelled, ~_rows.extreme_rows(as_logits(matrix, from_logits), labels))


def _sharpens(trial: Trial, scores: Tensor, from_logits: bool) -> bool:
    """Whether the calibrator, on the mean over its folds, makes the model more confident."""
    before = as_logits(scores, from_logits).softmax(1).amax(1).mean()
    after = [log_probabilities(calibrator, scores, from_logits).amax(1).exp().mean() for calibrator in trial.fitted]
    return bool(torch.stack(after).mean() > before)


def _choose(trials: Sequence[Trial], errors: int, default_sharpens: bool) -> tuple[Trial, str]:
    none, default, *_ = trials
    hits = {trial: int(torch.cat(trial.correct).sum()) for trial in trials}
    allowed = [
        trial
        for trial in trials
        if (trial.info.preserves_prediction or hits[trial] >= hits[none]) and not _is_better(none, trial, errors)
    ]
    better = [trial for trial in trials if _is_better(trial, default, errors, _MIN_RELATIVE_GAIN * default.nll)]
    if winners := [trial for trial in better if trial in allowed]:
        return min(winners, key=lambda trial: trial.nll), "It beats temperature scaling by more than noise."
    if default not in allowed:
        return none, "On the held-out samples, temperature scaling is significantly worse than no calibrator."
    # Too much confidence costs far more than too little, so raising it must at least help on the held-out samples.
    if default_sharpens and default.nll >= none.nll:
        return none, "Temperature scaling would raise the confidence, and the held-out samples speak against that."
    if better:
        return default, "Each method that beats it loses held-out accuracy, or is worse than no calibrator."
    if errors < _MIN_ERRORS:
        return default, f"Methods with more parameters need {_MIN_ERRORS} misclassified samples; there are {errors}."
    return default, f"No other method beats it by more than noise, and by {_MIN_RELATIVE_GAIN:.1%} of its NLL."


def harms_labels(before: Predictions, after: Predictions) -> bool:
    """Whether the multi-label predictions `after` have a significantly higher NLL than `before`, by `auto`'s test."""
    trials = []
    for side in (before, after):
        scores, from_logits = full_scores(side)
        logits = scores.double() if from_logits else scores.double().logit(eps=1e-15)
        losses = torch.nn.functional.softplus(torch.where(side.labels == 1, -logits, logits))
        trials.append(Trial(_NONE, fold_losses=[losses.masked_fill(side.labels == IGNORE, 0).sum(1)]))
    return _is_better(trials[0], trials[1], errors=len(before))


def _is_better(trial: Trial, other: Trial, errors: int, margin: float = 0) -> bool:
    """A one-sided paired t-test. The misclassified samples carry the variance, so they set its degrees of freedom."""
    from scipy.special import stdtrit

    gain, standard_error = trial.gain_over(other)
    return gain > max(stdtrit(max(errors - 1, 1), _CONFIDENCE_LEVEL) * standard_error, margin)
