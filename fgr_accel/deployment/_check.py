"""Has the traffic changed, and how accurate is the model on it?"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from fgr_accel.deployment._change import ChangeKind, find_change, strangeness
from fgr_accel.deployment._estimate import class_probabilities
from fgr_accel.deployment._inputs import GOOD_COUNT, labelled_sample, traffic_sample
from fgr_accel.metrics import Interval
from fgr_accel.reference._reference import Reference
from fgr_accel.reference._sample import Sample

_TO_LABEL, _MOST_UNUSUAL = 50, 24
_HEADLINES = {
    "unchanged": "The traffic is unchanged.",
    "class_shares": "The class shares have moved, but the images look as before.",
    "images": "The images have changed.",
}


@dataclass(frozen=True)
class Verdict:
    """What `check` found. Print it for the same in plain sentences.

    Attributes:
        kind: "unchanged", "class_shares" if only those have moved, or "images" if they have changed.
        accuracy: An estimate from no labels. After a large change of the images it tends to be too high.
        confidence: The mean confidence that the model serves.
        images: The number of images in the loader.
        distance: How far the mean features have moved, beyond what class shares explain. Sampling alone gives about 1.
        distance_limit: The distance past which the images count as changed.
        class_shares: The estimated share of each class. They mean little if the images have changed.
        reference_shares: The shares in the reference.
        reference_accuracy: The accuracy on the reference's images.
        reference_images: Their number.
        reference_is_estimated: Whether the model was adapted, so that `reference_accuracy` is an estimate too.
        classes: The class names.
        threshold_holds: Whether the model's `accept` rule keeps its guarantee. None if it has none.
        sets_hold: The same for its `sets`.
        to_label: The places in the loader of 50 random images.
        unusual: The places of the most unusual images, the most unusual first.
        measured_accuracy: The accuracy on the labelled images, with its exact 95% interval. None without labels.
        labelled_images: Their number.
    """

    kind: ChangeKind
    accuracy: float
    confidence: float
    images: int
    distance: float
    distance_limit: float
    class_shares: list[float]
    reference_shares: list[float]
    reference_accuracy: float
    reference_images: int
    reference_is_estimated: bool
    classes: list[str]
    threshold_holds: bool | None
    sets_hold: bool | None
    to_label: list[int]
    unusual: list[int]
    measured_accuracy: Interval | None
    labelled_images: int

    @property
    def changed(self) -> bool:
        """Whether the images or the class shares differ from the reference's."""
        return self.kind != "unchanged"

    def __str__(self) -> str:
        return "\n".join(_sentences(self))


def check(
    model: nn.Module, reference: Reference, loader: Iterable[Any], *, labelled: Iterable[Any] | None = None
) -> Verdict:
    """Compare unlabelled traffic with the reference. The model runs once over it, and memory does not grow with it.

    How it works:

    1. Other class shares move the mean features towards some class means. What remains of the move without those
    directions is compared with what sampling would leave, by a χ² test at the 0.5% level.
    2. If the images have not changed, a permutation test at the same level compares the counts of the predicted
    classes. The new shares are then estimated by EM.
    3. A second opinion on changed images centres their features on their own mean. It averages the logits of the last
    layer with those of the nearest class mean, and smooths each image's probabilities with its neighbours'. The
    estimated accuracy is the mean probability that this opinion gives to the model's predictions.

    With under three reference images of some class, the second opinion does without the class means, and moved shares
    may be reported as changed images. With thousands of images, a change too small to matter is reported too.

    Args:
        model: A classifier whose last layer is linear, or a `Calibrated` of one.
        reference: That model's `Reference`.
        loader: Batches of at least 50 images, as for `collect`, and best 300 or more. Labels are not read. The verdict
            rests on a random sample of at most 4,000.
        labelled: Batches of random images of the same traffic with their labels, to measure the accuracy on.

    Returns:
        The `Verdict`, with `changed`, `kind` and the estimated `accuracy`.

    Examples:
        >>> from fgr_accel.deployment import Reference
        >>> labels = torch.arange(600) % 2
        >>> images = torch.randn(600, 8) + torch.eye(1, 8) * (4 * labels[:, None] - 2)
        >>> model = torch.nn.Linear(8, 1)
        >>> _ = model.load_state_dict({"weight": torch.eye(1, 8), "bias": torch.zeros(1)})
        >>> reference = Reference().fit(model, [(images[:300], labels[:300])])
        >>> check(model, reference, [images[300:] + 1]).kind
        'images'
    """
    sample, total = traffic_sample(model, reference, loader)
    summary = reference.statistics
    change = find_change(reference, sample)
    known = labelled_sample(model, labelled, reference, sample)
    probs = class_probabilities(summary, sample.features, change)
    accept, sets = getattr(model, "accept", None), getattr(model, "sets", None)
    unchanged = change.kind == "unchanged"
    return Verdict(
        kind=change.kind,
        accuracy=float(probs.gather(1, sample.predictions[:, None]).mean()),
        confidence=float(sample.confidences.mean()),
        images=total,
        distance=change.distance,
        distance_limit=change.limit,
        class_shares=change.shares.tolist(),
        reference_shares=summary.class_shares.tolist(),
        reference_accuracy=reference.accuracy,
        reference_images=reference.images,
        reference_is_estimated=reference.estimated,
        classes=getattr(model, "labels", None) or [str(index) for index in range(probs.shape[1])],
        threshold_holds=None if accept is None else unchanged,
        sets_hold=None if sets is None else unchanged or (change.kind != "images" and sets.settings["per_class"]),
        to_label=sorted(sample.rows[:_TO_LABEL].tolist()),
        unusual=sample.rows[strangeness(reference, sample).topk(_MOST_UNUSUAL).indices].tolist(),
        measured_accuracy=None if known is None else _clopper_pearson(known),
        labelled_images=0 if known is None else len(known),
    )


def _clopper_pearson(sample: Sample) -> Interval:
    from scipy.stats import binomtest

    right = int((sample.predictions == sample.labels).sum())
    return Interval(right / len(sample), *map(float, binomtest(right, len(sample)).proportion_ci()))


def _sentences(verdict: Verdict) -> Sequence[str]:
    lines = [_HEADLINES[verdict.kind]]
    if verdict.kind == "class_shares":
        lines.append(_largest_moves(verdict))
    lines += _about_accuracy(verdict)
    if verdict.images < GOOD_COUNT:
        lines.append(f"With only {verdict.images} images, a small change can be missed. {GOOD_COUNT} would do better.")
    if verdict.reference_images < GOOD_COUNT and not verdict.reference_is_estimated:
        lines.append(
            f"The reference has only {verdict.reference_images} images, so the estimate is rough, and changed images "
            f"can pass for moved class shares. Calibrate on {GOOD_COUNT} or more, or give them as --reference-data."
        )
    for name, holds in (("accept threshold", verdict.threshold_holds), ("rule for sets", verdict.sets_hold)):
        if holds is not None:
            lines.append(f"The stored {name} {'still applies' if holds else 'no longer has its guarantee'}.")
    return lines


def _about_accuracy(verdict: Verdict) -> list[str]:
    """What was measured comes first, and overrules the estimate."""
    before = f"{'an estimated ' if verdict.reference_is_estimated else ''}{verdict.reference_accuracy:.0%}"
    against = f"against {before} on the reference images. The model's mean confidence is {verdict.confidence:.0%}."
    if (measured := verdict.measured_accuracy) is None:
        caveat = "That is an estimate from no labels."
        if verdict.kind == "images":
            caveat += " After such a change it tends to be too high, for a weak model by as much as 30 points."
        return [f"Expect an accuracy near {verdict.accuracy:.0%}, {against}", caveat]
    refuted = "" if measured.low <= verdict.accuracy <= measured.high else " The labels refute it."
    return [
        f"On the {verdict.labelled_images:,} labelled images the accuracy is {measured.value:.0%}, {against}",
        f"If they were drawn at random, the accuracy lies between {measured.low:.0%} and {measured.high:.0%}, with 95% "
        f"confidence. The estimate without labels is {verdict.accuracy:.0%}.{refuted}",
    ]


def _largest_moves(verdict: Verdict) -> str:
    moves = zip(verdict.classes, verdict.reference_shares, verdict.class_shares, strict=True)
    largest = sorted(moves, key=lambda move: -abs(move[2] - move[1]))[:3]
    return f"The largest moves: {'; '.join(f'{name} from {old:.0%} to {new:.0%}' for name, old, new in largest)}."
