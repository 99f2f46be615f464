"""A copy of a model, fitted to new traffic."""

import copy
import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fgr_accel._core.inference import holds_images, split_batch
from fgr_accel._core.models import unwrap
from fgr_accel.calibrators import Calibrator, PriorShift
from fgr_accel.calibrators._prior_shift import estimate_shares
from fgr_accel.deployment import _refit
from fgr_accel.deployment._change import find_change
from fgr_accel.deployment._inputs import labelled_sample, measured_accuracy, open_labelled, read_traffic
from fgr_accel.hub import Calibrated, ImageDigests
from fgr_accel.hub._checkpoint import RECORDS
from fgr_accel.hub._model_libraries import mark_folded
from fgr_accel.metrics import Interval
from fgr_accel.reference._changed import ChangedImages
from fgr_accel.reference._estimate import estimate_accuracy
from fgr_accel.reference._head import Head, Linear
from fgr_accel.reference._reference import Reference, reference_of
from fgr_accel.reference._sample import Sample, batch_samples
from fgr_accel.reference._temperature import scale_for_labels
from fgr_accel.workflow._fitting import describe_prevalence
from fgr_accel.workflow._images import Source, open_images
from fgr_accel.workflow._loaders import BatchLoader
from fgr_accel.workflow._models import Model, as_calibrated

_KEPT_IMAGES, _BATCH, _BATCHES_FOR_MOMENTS = 448, 64, 3
_PRIOR_IMAGES = 10  # at the reference's prevalence, which are added to the labels' counts
# The gain in held-out NLL, in standard errors, for which labels overrule what was fitted without them.
_EVIDENCE = {"unchanged": 2.5, "class_shares": 2.5, "images": 1.0}
_ADAPTED_BEFORE = (
    "This model was adapted before, so its errors would add up. Adapt the original checkpoint, or give labelled images "
    "of the traffic that it was adapted to as --reference-data."
)
_FOUND = {
    "unchanged": "No change was found.",
    "class_shares": "The prevalence of the classes has moved, and no change of the images was found.",
    "images": "The images have changed.",
}


def adapt(
    model: Model,
    reference: Reference,
    loader: Source,
    *,
    keep_predictions: bool | None = None,
    labelled: Source | None = None,
    prior_shift: bool = False,
    foldable: bool = False,
    old_images: Source | None = None,
) -> Calibrated:
    """Fit a copy of the model to new traffic.

    Without labels, the images that have changed get a lower confidence, by the estimate that `check` reports, and
    familiar ones keep their probabilities. With labels, the normalisation layers and the last layer can change too,
    if that is better in cross-validation by more than a standard error. The result is then a plain network with a
    temperature, and is for the new traffic alone.

    If nothing was found and nothing is fitted, the model is copied with its decision rules. Otherwise the result has
    no `accept` or `sets`, whose guarantees would be void, and its `reference` describes the new traffic. Such a
    reference rests on estimates, so adapting the result again is refused: start from the original.

    Args:
        model: A classifier whose last layer is linear, a `Calibrated` of one, or its path. It is not changed.
        reference: That model's `Reference`.
        loader: At least 50 images of the traffic, and best 300 or more: a path or batches, as for `open_images`. Labels
            are not read. Of more than 4,000, a random sample is used.
        keep_predictions: Change only the confidence. The default does so unless there are labels. False without labels
            changes predictions only for a new prevalence, or where all features have plainly moved together.
        labelled: At least 10 random images of the traffic with their labels, and best 50 or more.
        prior_shift: Give the model a `PriorShift` for the traffic's prevalence, which EM estimates. It can change
            predictions. It takes no labels, and is refused if the images have changed.
        foldable: Use one temperature for all images, which can be merged into the model's head.
        old_images: Labelled images like the reference's, on which to measure what the change costs there. Without
            them, that is estimated.

    Returns:
        A `Calibrated`. Its `summary()` says what was done, and gives the accuracy before and after.

    Examples:
        >>> from fgr_accel.deployment import Reference
        >>> labels = torch.arange(600) % 2
        >>> images = torch.randn(600, 8) + torch.eye(1, 8) * (4 * labels[:, None] - 2)
        >>> model = torch.nn.Linear(8, 1)
        >>> _ = model.load_state_dict({"weight": torch.eye(1, 8), "bias": torch.zeros(1)})
        >>> reference, shifted = Reference().fit(model, [(images[:300], labels[:300])]), images[300:] + 3
        >>> adapted = adapt(model, reference, [shifted], labelled=[(shifted[:50], labels[300:350])])
        >>> float((adapted(shifted).argmax(1) == labels[300:]).float().mean()) > 0.9
        True
    """
    if prior_shift and (labelled is not None or keep_predictions):
        raise ValueError(
            "A prior shift is estimated without labels, and can change predictions. Leave out --prior-shift, or else "
            "--labelled and --keep-predictions."
        )
    keep = labelled is None and not prior_shift if keep_predictions is None else keep_predictions
    if labelled is not None and getattr(reference, "estimated", False):
        raise ValueError(_ADAPTED_BEFORE)
    job = _Job.read(as_calibrated(model), reference, loader, labelled)
    if job.kind != "unchanged" or labelled is not None:
        job.refuse_if_adapted()
    if job.kind == "images" and prior_shift:
        raise ValueError(
            "The images have changed, and without labels that cannot be told from another prevalence. Adapt without "
            "--prior-shift. 50 labelled images would settle it."
        )
    fit = job.fit_without_refit(keep)
    if job.known is not None:
        fit = job.fit_to_labels(fit, keep)
    if foldable and isinstance(fit.calibrator, ChangedImages):
        fit = job.for_all_images(fit.calibrator.for_folding())
    if job.kind == "unchanged" and not fit.part:
        return job.copied()
    return job.finished(fit, keep, old_images)


@dataclass
class _Fit:
    """A calibrator for the job's network once that has the `head` and the `corrections`.

    `part` names what was fitted, if anything. `held_out` are the labelled images' logits, each from a fit
    without it, and `kept` is the estimated fraction of old images that keep their prediction.
    """

    calibrator: Calibrator
    part: str = ""
    head: Linear | None = None
    corrections: Any = ()
    held_out: Tensor | None = None
    kept: float = 1.0

    def log_probs(self, sample: Sample, head: Linear) -> Tensor:
        """What it serves for the images of `sample`, whose features must be those after any corrections."""
        if isinstance(self.calibrator, ChangedImages) and self.part:
            return self.calibrator.repaired(sample.log_probs, sample.recorded)
        return self.calibrator((self.head or head)(sample.features)) if self.part else sample.log_probs


@dataclass
class _Job:
    """The `model`, what it gave for the traffic and the labelled images, and a copy of its parts to work on."""

    model: Calibrated
    reference: Reference
    loader: Any
    traffic: Sample
    labelled: Any = None
    known: Sample | None = None
    images: list[Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        change, self.summary = find_change(self.reference, self.traffic), self.reference.statistics
        self.kind, self.classes = change.kind, len(self.summary.bias)
        self.estimate = estimate_accuracy(
            self.summary, self.reference.familiarity, self.traffic, self.kind, change.shares
        )
        self.network, self.base = copy.deepcopy((unwrap(self.model.model), self.model.calibrator))
        self.base = _refit.temperature(1.0, self.classes) if self.base.kind == "folded" else self.base.cpu()
        self.head = Head(self.network).read()

    @classmethod
    def read(cls, model: Calibrated, reference: Reference, source: Source, labelled: Source | None) -> "_Job":
        loader, images = open_images(source, model, labelled=False, keep_calibrated=True), list[Tensor]()
        if labelled is not None and isinstance(loader, BatchLoader):  # it may be an iterator, or shuffle itself
            loader = replace(loader, batches=_keeping(loader.batches, images))
        traffic, known = read_traffic(model, reference, loader).require_enough().sample, None
        if labelled is not None:
            labelled = open_labelled(model, reference, labelled)
            if isinstance(labelled, BatchLoader):
                labelled = replace(labelled, batches=list(labelled.batches))
            known = labelled_sample(model, labelled, reference, traffic)
        return cls(model, reference, loader, traffic, labelled, known, images)

    def refuse_if_adapted(self) -> None:
        """An adapted model needs a reference that was made for it from labels."""
        own, given = self.head.weight.flatten(), self.summary.weight.flatten()
        was_refitted = getattr(self.model.reference, "estimated", False) and F.cosine_similarity(own, given, 0) < 0.9999
        if self.reference.estimated or was_refitted:
            raise ValueError(_ADAPTED_BEFORE)

    def fit_without_refit(self, keep: bool) -> _Fit:
        if self.kind == "class_shares" and not keep:
            # The reference's layer has the temperature and the biases of the old images in it.
            before, calibrator = self.summary.class_shares, PriorShift()
            shares = estimate_shares(self.summary.head(self.traffic.features), before)
            bias = (shares / before).log()
            calibrator.set_fitted({"inverse_temperature": 1.0, "bias": bias, "prevalence": shares}, self.classes)
            return _Fit(calibrator, "prevalence", self.summary.head)
        if self.estimate.evidence is None:
            return _Fit(self.base)
        parts = self.base, self.head, self.reference, self.traffic, self.estimate
        repair = _refit.repair_confidence(*parts, keep_predictions=keep, known=self.known)
        if repair.familiarity is None and repair.overall is not None:
            return self.for_all_images(repair.overall)
        return _Fit(repair, "calibrator")

    def for_all_images(self, calibrator: Calibrator) -> _Fit:
        return _Fit(calibrator, "calibrator" if isinstance(calibrator, ChangedImages) else "temperature")

    def fit_to_labels(self, fit: _Fit, keep: bool) -> _Fit:
        """A refit of the network, or else one temperature for all images, if the labels prefer it to `fit`."""
        assert self.known is not None
        known, evidence = self.known, _EVIDENCE[self.kind]
        served = fit.log_probs(known, self.head).clamp_min(-100)
        scale = scale_for_labels(served, known.labels, 1.0)
        losses, rescaled = (F.cross_entropy(served * one, known.labels, reduction="none") for one in (1, scale))
        if not keep:
            head = _refit.served_head(self.head, self.base)
            head = head.scaled(float(self.summary.weight.norm() / head.weight.norm()))
            best = _refit.best_candidate(self.network, head, self._corrections(known), known, self.labelled)
            parts = ["normalisation layers"] * bool(best.corrections) + ["last layer"] * (best.penalty < math.inf)
            if parts and _refit.is_better(best.losses, rescaled, evidence):
                kept = _refit.kept_by_corrections(self.network, self.summary.head, best, self.labelled)
                calibrator = _refit.temperature(best.scale, self.classes)
                return _Fit(calibrator, " and ".join(parts), best.head, best.corrections, best.logits, kept)
        changes_predictions = fit.head is not None or not torch.equal(served.argmax(1), known.predictions)
        if not changes_predictions and _refit.is_better(rescaled, losses, evidence):
            scale = scale_for_labels(known.log_probs.clamp_min(-100), known.labels, 1.0)
            confidence = float((self.traffic.log_probs * scale).softmax(1).amax(1).mean())
            if (linear := _refit.one_temperature(self.base, self.head(self.traffic.features), confidence)) is not None:
                return self.for_all_images(linear)
        return fit

    def _corrections(self, known: Sample) -> Any:
        if self.kind != "images" or self.reference.moments is None or not (batches := self._some_batches()):
            return []
        counts = torch.bincount(known.labels, minlength=self.classes) + _PRIOR_IMAGES * self.summary.class_shares
        return self.reference.moments.corrections(self.network, batches[:_BATCHES_FOR_MOMENTS], counts / counts.sum())

    def _some_batches(self) -> list[Tensor]:
        """Random images of the traffic, in random order."""
        if not self.images and not isinstance(self.loader, BatchLoader):
            some = self.loader._with_rows(self.loader.dataset[:_KEPT_IMAGES])
            self.images = [image for batch in some for image in split_batch(batch)[0]]
        return [torch.stack(self.images[start : start + _BATCH]) for start in range(0, len(self.images), _BATCH)]

    def copied(self) -> Calibrated:
        result = copy.deepcopy(self.model).eval()
        result.reference = result.reference or self.reference
        result._describe(summary=f"{_FOUND[self.kind]} The checkpoint is copied as it is.")
        return result

    def finished(self, fit: _Fit, keep: bool, old_images: Source | None) -> Calibrated:
        network, traffic = self.network.eval(), self.traffic
        for correction in fit.corrections:
            correction.write(network)
        if fit.head is not None:
            Head(network).write(fit.head)
        if self.model.calibrator.kind == "folded":  # that calibration was for other traffic
            mark_folded(network, None)
        if fit.corrections:
            traffic = Sample.drawn(batch_samples(network, self._some_batches(), labelled=False))
        traffic = replace(traffic, log_probs=fit.log_probs(traffic, self.head))
        results = self._results(fit, traffic)

        fit.calibrator.weights_digest = None
        adapted = self.model.with_parts(network, fit.calibrator).eval()
        # Labels that are drawn from the adapted probabilities stand in for the true ones.
        drawn = torch.multinomial(traffic.log_probs.exp(), 1, generator=torch.Generator().manual_seed(0))[:, 0]
        adapted.reference = reference_of(network, replace(traffic, labels=drawn))
        _, low, high = results["accuracy"][1]
        adapted.reference.estimated, adapted.reference.accuracy_range = True, (low, high)
        adapted.digests, RECORDS[network] = self._digests(fit), adapted._record  # `save_calibrated` finds them there
        results["old_accuracy_is_measured"] = old_images is not None
        if old_images is not None:
            old = list(open_images(old_images, self.model, keep_calibrated=True, max_images=_KEPT_IMAGES))
            for index, model in enumerate((self.model, adapted)):
                sample = Sample.drawn(batch_samples(model, old, labelled=True)).with_labels()
                results["old_accuracy"][index] = float((sample.predictions == sample.labels).float().mean())
        labels = f" and {results['labels']:,} labelled ones" if self.known else ""
        seen = f"{len(self.traffic):,} unlabelled images of {self.loader.name}{labels}"
        adapted._describe(
            summary="\n".join(self._sentences(fit, results, keep)),
            adapted_to=f"its {fit.part or 'reference'} {'were' if fit.corrections else 'was'} fitted to {seen}",
            adaptation=results,
        )
        return adapted

    def _digests(self, fit: _Fit) -> ImageDigests:
        """The labelled images count as training images if they moved the last layer."""
        before, few = self.model.digests, [] if self.known is None else [self.labelled.digests]
        trained = np.concatenate([before.trained, *(few if "last layer" in fit.part else [])])
        calibrated = np.concatenate([before.calibrated, self.loader.digests, *few])
        return replace(before, trained=trained, calibrated=calibrated)

    def _results(self, fit: _Fit, traffic: Sample) -> dict[str, Any]:
        """What calibration.json stores. `traffic` is as the adapted model serves it."""
        before = after = self.estimate.accuracy
        commonest, kept = None, fit.kept
        if (known := self.known) is not None:
            held_out = fit.log_probs(known, self.head) if fit.held_out is None else fit.held_out
            before, after = (measured_accuracy(one.argmax(1) == known.labels) for one in (known.log_probs, held_out))
            commonest = float(known.labels.bincount().max() / len(known))
        elif not torch.equal(traffic.predictions, self.traffic.predictions):
            value = float(traffic.confidences.mean())
            after = Interval(value, min(before.low, value), min(before.high + max(value - before.value, 0), 1))
        new = fit.head or (_refit.served_head(self.head, fit.calibrator) if fit.part == "temperature" else None)
        if new is not None:
            kept *= _refit.kept_by_head(self.reference, _refit.served_head(self.head, self.base), new, self.traffic)
        return {
            "found": self.kind,
            "fitted": fit.part,
            "images": len(self.traffic),
            "labels": len(known or ()),
            "confidence": [float(one.confidences.mean()) for one in (self.traffic, traffic)],
            "accuracy": [list(before), list(after)],
            "commonest_class": commonest,
            "old_accuracy": [float(self.summary.served_accuracy) * share for share in (1, kept)],
        }

    def _sentences(self, fit: _Fit, results: dict[str, Any], keep: bool) -> Iterator[str]:
        before, after = ("{:.0%} ({:.0%} to {:.0%})".format(*interval) for interval in results["accuracy"])
        accuracy = f"is {before}" if before == after else f"goes from {before} to {after}"
        is_gated = getattr(fit.calibrator, "familiarity", None) is not None
        yield _FOUND[self.kind]
        if not fit.part:
            yield "The probabilities stay as they are."
        elif isinstance(fit.calibrator, PriorShift):
            prevalence = describe_prevalence(fit.calibrator.prevalence, self.model.labels)
            yield f"The model is now for this prevalence: {prevalence}."
        elif fit.held_out is not None:
            layers = fit.part.replace("norm", f"first {len(fit.corrections)} norm")
            yield f"The {layers} {'were' if fit.corrections else 'was'} fitted again."
        elif is_gated:
            share = float(fit.calibrator.is_changed(self.traffic.recorded).float().mean())  # type: ignore[operator]
            yield f"{share:.0%} of them stand out from the reference's images, and are calibrated anew."
        else:
            yield f"All images get one new temperature{'' if before == after else ', and each class a new bias'}."
        if fit.part:
            yield "The mean confidence goes from {:.0%} to {:.0%}.".format(*results["confidence"])
        if self.known is not None:
            checked = "" if fit.held_out is None else ", each scored by a fit without it,"
            yield f"On the {results['labels']:,} labelled images{checked} the accuracy {accuracy}, with 95% confidence."
            yield f"Always answering their commonest class would give {results['commonest_class']:.0%}."
        else:
            yield f"By an estimate from no labels, the accuracy {accuracy}."
        if self.known is None and self.kind == "images":
            yield (
                "Without labels, a new style cannot be told from another prevalence, so the estimate tends to be too "
                "high, and even its range can be. 50 labelled images (--labelled) would settle it, and can raise the "
                "accuracy."
            )
        elif self.kind == "class_shares" and keep:
            yield "--prior-shift would fit the probabilities to the new prevalence, which can change predictions."
        old, new = results["old_accuracy"]
        if results["old_accuracy_is_measured"]:
            yield f"On the old images the accuracy goes from {old:.0%} to {new:.0%}."
        elif new < old - 0.005:
            yield f"On the old images the accuracy may fall from {old:.0%} to {new:.0%}, a guess that can be far off."
            yield "Keep the original for those. With --reference-data, the loss is measured and not estimated."
        elif is_gated:
            yield "The old images keep their probabilities, but for the few that stand out too."
        elif fit.part:
            yield "On the old images, expect the same accuracy, with another confidence."
        if self.model.accept or self.model.sets:
            yield "The earlier decision rules were removed. `threshold` fits new ones, on other labelled traffic."


def _keeping(batches: Iterable[Any], kept: list[Tensor]) -> Iterator[Any]:
    """Pass the batches on, and keep a random sample of their images in random order."""
    generator, seen = random.Random(0), 0
    for batch in batches:
        for image in split_batch(batch)[0] if holds_images(batch) else ():
            place, seen = generator.randint(0, seen), seen + 1
            if place < _KEPT_IMAGES:
                kept.insert(place, image.to("cpu", copy=True))
                del kept[_KEPT_IMAGES:]
        yield batch
