"""Fits a calibrator on predictions or on images, measures it on held-out samples, and says what it found."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from fgr_accel._core.classes import warn_if_near_chance
from fgr_accel._core.inference import Outputs, run_model
from fgr_accel._core.text import markdown_table, printable
from fgr_accel.calibrators import Calibrator, PlattScaling, PriorShift, cross_validate, list_calibrators
from fgr_accel.calibrators._auto import Comparison, compare_calibrators, harms_labels
from fgr_accel.calibrators._registry import CalibratorInfo, calibrator_info, no_calibrator
from fgr_accel.calibrators._validation import fit_on, full_scores
from fgr_accel.data import corrupt
from fgr_accel.data._preprocessing import Preprocessing, pixels_of
from fgr_accel.hub._card_metrics import Evaluation, results_table
from fgr_accel.predictions import Predictions
from fgr_accel.predictions._collect import predictions_of
from fgr_accel.workflow._loaders import ImageLoader, Loader

# From this many scores on, the progress bar is shown even where the output is not a terminal.
_SLOW_SCORES = 1_000_000
_FEW_SAMPLES = 50
# A method that is fitted on labelled images is measured on a fifth of them, within these bounds.
_FEWEST_HELD_OUT, _MOST_HELD_OUT = 25, 500
_CORRUPTIONS, _SEVERITY = ("gaussian_noise", "defocus_blur", "fog", "pixelate"), 3


class Fit(NamedTuple):
    """A fitted calibrator, how it did on samples that it did not see, and both as paragraphs of text."""

    calibrator: Calibrator
    evaluation: Evaluation | None
    paragraphs: list[str]


@dataclass
class Method:
    """How to fit a calibrator. The fields are as in `calibrate`; settings that contradict each other are refused."""

    method: str | Calibrator = "auto"
    folds: int = 5
    cord: bool = False
    foldable: bool = False
    prevalence: float | Sequence[float] | None = None
    has_unlabelled: bool = False

    def __post_init__(self) -> None:
        if self.prevalence is not None or self.has_unlabelled:
            if self.method not in ("auto", "prior_shift") or self.cord:
                raise ValueError("--prevalence and --unlabelled fit a prior shift. Leave out --method and --cord.")
            PriorShift(self.prevalence)  # it refuses bad values before any model runs
            self.method = "prior_shift"
        elif self.method == "prior_shift":
            raise ValueError("prior_shift needs the prevalence of the classes. Give --prevalence or --unlabelled.")
        info = self.info
        if self.cord and isinstance(self.method, Calibrator):
            raise ValueError("cord= goes with the name of a method. Wrap your own calibrator in CORD(...).")
        if self.cord and info is not None and info.needs_images and not info.preserves_prediction:
            raise ValueError(f"CORD cannot wrap {info.name}, which is fitted on images. Leave out --cord.")
        if self.foldable and (self.cord or (info is not None and not info.foldable)):
            foldable = ", ".join(list_calibrators(foldable=True))
            raise ValueError(f"Only {foldable} can be folded, and not with --cord. Leave out --fold.")

    @property
    def info(self) -> CalibratorInfo | None:
        """The record of a method that is given by name; None for `auto` or for a calibrator."""
        return calibrator_info(self.method) if isinstance(self.method, str) and self.method != "auto" else None

    @property
    def needs(self) -> Any:
        """Its `needs_images`, `needs_labels` and `needs_domains` say what the fit takes."""
        return self.method if isinstance(self.method, Calibrator) else self.info or Calibrator

    def check_task(self, task: str) -> None:
        suits_labels = isinstance(self.method, Calibrator) or (self.method in ("auto", "platt") and not self.cord)
        if task == "multilabel" and not suits_labels:
            raise ValueError(
                "A multi-label task is calibrated by Platt scaling for each label. Leave out --method, --cord, "
                "--prevalence and --unlabelled."
            )


def fit_on_predictions(predictions: Predictions, method: Method, data: str, unlabelled: Tensor | None = None) -> Fit:
    """`data` names the predictions, and `unlabelled` [M, K] are scores of the same form from where it will be used."""
    from fgr_accel.report._summary import describe_changes  # the package loads matplotlib

    method.check_task(predictions.task)
    if predictions.task != "multilabel":
        # The fit warns too, but only here can a refusal name the classes.
        with warnings.catch_warnings(action="ignore"):
            predicted = full_scores(predictions)[0].argmax(1)
            warn_if_near_chance(predicted, predictions.labels, predictions.classes, fitting=True)
    if method.method == "prior_shift":
        return _fit_prior_shift(predictions, method.prevalence, unlabelled)
    if isinstance(method.method, Calibrator) or predictions.task == "multilabel":
        calibrator = method.method if isinstance(method.method, Calibrator) else PlattScaling("multilabel")
        with warnings.catch_warnings(action="ignore"):  # the final fit gives the warnings that hold for all samples
            sides = predictions, cross_validate(calibrator, predictions, method.folds)
        name, choice = calibrator.kind, []
        if method.method == "auto" and harms_labels(*sides):
            name, calibrator = "none", no_calibrator("multilabel", predictions.labels.shape[1])
            sides = predictions, predictions
            choice = ["auto chose none. Platt scaling was worse on held-out samples, by more than noise."]
        else:
            fit_on(calibrator, predictions)
    else:
        is_slow = full_scores(predictions)[0].numel() >= _SLOW_SCORES
        options: dict[str, Any] = {"folds": method.folds, "cord": method.cord, "foldable": method.foldable}
        comparison = compare_calibrators(predictions, method.info, progress=is_slow or sys.stderr.isatty(), **options)
        name, sides, calibrator = comparison.chosen.info.name, comparison.before_and_after(), comparison.fit()
        choice = [] if method.info else [_candidates_table(comparison), f"auto chose {name}. {comparison.reason}"]
    if len(predictions) < _FEW_SAMPLES:
        message = f"With {len(predictions)} samples, the fit and its metrics are mostly noise. Give more."
        warnings.warn(message, stacklevel=2)

    evaluation = Evaluation(*sides, data, cross_validated=True)
    overall = next(iter(evaluation.metrics["groups"].values()))
    paragraphs = [f"{name}, on {len(sides[0]):,} held-out samples of {method.folds} folds:"]
    paragraphs.append(results_table(evaluation.metrics, printable))
    if predictions.task != "multilabel":
        paragraphs.append(describe_changes(overall))
    is_risk = "mean_risk" in overall["before"]
    paragraphs = paragraphs + choice if is_risk else choice + paragraphs  # the findings about a risk come first
    paragraphs.append(f"Fitted {name} on all {len(predictions):,} samples: {calibrator.summary()}.")
    return Fit(calibrator, evaluation, paragraphs + _caveats(overall, is_risk, is_named=not choice))


def _candidates_table(comparison: Comparison) -> str:
    rows = []
    for trial in comparison.trials:
        gain, standard_error = trial.gain_over(comparison.default)
        shown = "" if trial is comparison.default else f"{gain:+.4f} ± {standard_error:.4f}"
        rows.append([trial.info.name, f"{trial.nll:.4f}", f"{trial.ece:.2%}", shown])
    return markdown_table(["Method", "Held-out NLL", "Held-out ECE", "Gain over temperature ± s.e."], rows)


def _caveats(overall: dict[str, Any], is_risk: bool, is_named: bool) -> list[str]:
    """`overall` has the held-out metrics. Only a method that the user named can be clearly worse than none."""
    before, after = (overall[side].get("nll", overall[side].get("risk_nll")) for side in ("before", "after"))
    if is_named and before is not None and after is not None and after > before + 1e-6:
        warnings.warn(
            f"On held-out samples the NLL is worse with this calibrator than without it: {after:.4f} against "
            f"{before:.4f}. More samples would give a better fit; --method none leaves the model as it is.",
            stacklevel=3,
        )
    if not overall["tpcr"]:
        return []
    if is_risk:
        return [f"{overall['tpcr']:.2%} of the held-out risks cross 50%. If you act on a threshold, choose it again."]
    return ["It changes some predictions. To keep every one, add --cord or use --method temperature."]


def _fit_prior_shift(predictions: Predictions, prevalence: Any, unlabelled: Tensor | None) -> Fit:
    scores, from_logits = full_scores(predictions)
    calibrator = PriorShift(prevalence).fit(scores, predictions.labels, from_logits=from_logits, unlabelled=unlabelled)
    counts = predictions.labels[predictions.labelled].bincount(minlength=scores.shape[1])
    how = "as given" if unlabelled is None else f"as estimated from {len(unlabelled):,} unlabelled samples"
    lines = [
        f"The labelled samples have the prevalence {describe_prevalence(counts / counts.sum(), predictions.classes)}.",
        f"Fitted prior_shift for {describe_prevalence(calibrator.prevalence, predictions.classes)}, {how}.",
        "That holds if each class looks as it did. Nothing was measured, as no labelled samples have that prevalence.",
    ]
    return Fit(calibrator, None, ["\n".join(map(printable, lines))])


def describe_prevalence(shares: Any, classes: Sequence[str] | None) -> str:
    """The eight commonest classes, in their order."""
    shown = sorted(shares.argsort(descending=True)[:8].tolist())
    parts = [f"{f'class {k}' if classes is None else classes[k]} {100 * float(shares[k]):.3g}%" for k in shown]
    return ", ".join(parts + ["..."] * (len(shown) < len(shares)))


def fit_on_images(model: nn.Module, images: Loader, method: Method, preprocessing: Preprocessing | None) -> Fit:
    """If the images are labelled files and there are enough, some are held out to measure on."""
    mean, std = (None, None) if preprocessing is None else (preprocessing.mean, preprocessing.std)
    calibrator: Any = method.method if method.info is None else method.info.create(mean=mean, std=std)
    count = len(images.digests) if isinstance(images, ImageLoader) and calibrator.needs_labels else 0
    held_out = min(count // 5, _MOST_HELD_OUT)
    if not isinstance(images, ImageLoader) or held_out < _FEWEST_HELD_OUT or count - held_out < calibrator.min_rows:
        calibrator.fit(model, images, progress=sys.stderr.isatty())
        reason = "No images were held out" if calibrator.needs_labels else "It used no labels"
        return Fit(
            calibrator, None, [f"Fitted {calibrator.kind}: {calibrator.summary()}. {reason}, so nothing was measured."]
        )

    calibrator.fit(model, images._with_rows(images.dataset[:-held_out]), progress=sys.stderr.isatty())
    batches = _clean_and_corrupted(images._with_rows(images.dataset[-held_out:]))
    outputs = Outputs.joined(run_model(model, batches, calibrator=calibrator))
    before, after = (predictions_of(outputs, "multiclass", None, calibrated=side) for side in (False, True))
    evaluation = Evaluation(before, after, f"other images of {images.name}")
    paragraphs = [
        f"Fitted {calibrator.kind}: {calibrator.summary()}.",
        f"On {held_out:,} other images. The shifts are {', '.join(_CORRUPTIONS)} at severity {_SEVERITY}:",
    ]
    return Fit(calibrator, evaluation, [*paragraphs, results_table(evaluation.metrics)])


def _clean_and_corrupted(loader: ImageLoader) -> Iterator[tuple[Tensor, Tensor, list[str]]]:
    for seed, (images, labels, *_) in enumerate(loader):
        yield images, labels, ["clean"] * len(images)
        if images.shape[1] in (1, 3):  # corruptions are defined for grey and RGB images alone
            for name in _CORRUPTIONS:
                pixels = corrupt(pixels_of(images, loader.preprocessing), name, _SEVERITY, seed=seed)
                yield loader.preprocessing.normalise(pixels), labels, [f"{name}/{_SEVERITY}"] * len(images)
