"""What `check` found, as a value and in plain sentences."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from fgr_accel._core.text import markdown_table
from fgr_accel.deployment._change import ChangeKind
from fgr_accel.metrics import Interval
from fgr_accel.reference._familiarity import UNFAMILIAR
from fgr_accel.reference._reference import GOOD_COUNT

RuleFinding = Literal["refuted", "changed", "other_images", "untested", "no_sign"]  # the worst first

_HEADLINES = {
    "unchanged": "No change was found.",
    "class_shares": "The classes' prevalence has moved, but no change of the images was found.",
    "images": "The images have changed.",
}
_LOOKS = {
    "style": "They look more like a new style, such as another camera or damage, than like unknown content.",
    "content": "They look more like unknown content than like a new style.",
}
_RULES = {"accept": "accept threshold", "sets": "rule for sets"}
_FINDINGS = {
    "refuted": "The labels refute the stored {}: it is right less often than it promises. Fit it again.",
    "changed": "The stored {} has no guarantee on this traffic.",
    "other_images": "The stored {} was fitted on images unlike this traffic, and has no guarantee on it. Fit it again.",
    "untested": "Nothing is known about the stored {}: it or the reference is too old to be tested. Fit them again.",
    "no_sign": "Nothing was found against the stored {}.",
}


@dataclass(frozen=True)
class Verdict:
    """What `check` found. Print it for the same in plain sentences.

    Attributes:
        kind: "images" if they have changed or some files are unreadable, "class_shares" if only the prevalence has
            moved, and "unchanged" if neither was found.
        readable_kind: The same for the readable images alone.
        changed_share: The estimated fraction of the traffic that is unlike the reference, or unreadable. It misses
            changed images that look ordinary to the model. None for a reference of version 1.
        changed_share_interval: The same with its 95% interval, whose top is what could have been missed.
        looks_like: "style" or "content", as a hint at what has changed. None where that cannot be told.
        unfamiliar: The files of the images that are not familiar, the strangest first; for batches, their places in the
            loader. One ordinary image in twenty is among them. Empty for a reference of version 1.
        unreadable: A message for each file that could not be read, and each folder without a readable image.
        unjudged: The fraction of images that seem to be of classes that the reference lacks, and were not tested.
        accuracy: An estimate from no labels. After a large change of the images it tends to be too high.
        accuracy_range: The same with a range. After a change of the images, the truth tends to lie near its low end
            if the classes have kept their prevalence, and can reach its high end if one class dominates.
        confidence: The mean confidence that the model serves.
        images: The number of images that were looked at.
        distance: How far the mean features have moved, beyond what prevalence explains. Sampling alone gives about 1.
        distance_limit: The distance past which that test finds changed images. Other tests may find them before.
        class_shares: The estimated prevalence of each class. It means little if the images have changed.
        reference_shares: The prevalence in the reference.
        reference_accuracy: The accuracy on the reference's images, with the calibrator.
        reference_images: Their number.
        reference_is_estimated: Whether the model was adapted, so that `reference_accuracy` is an estimate too.
        classes: The class names.
        rules: For the model's "accept" and "sets", if it has them: "refuted" by the labels; "changed" traffic;
            "other_images" if the rule was fitted on images unlike the traffic; "untested" if it or the reference has
            version 1; or "no_sign" of any of that.
        threshold_holds: Whether nothing was found against the `accept` rule, which is no proof. None if it has none.
        sets_hold: The same for `sets`.
        measured_accuracy: The accuracy on the labelled images, with its exact 95% interval. None without labels.
        labelled_images: Their number.
        min_accuracy: The lowest accuracy that was asked for, or None.
        to_label: The places in the loader of 50 random images.
        guesses: The class that the model gives each of those.
        unusual: The places of the 24 strangest images, the strangest first.
        ordinary: The places of some random images from the more ordinary half.
        files: The file at each place. None for batches.
        parts: The verdict on each folder, if there were several; None for one of under 50 images. The other
            attributes are about the folders together, and `rules` has the worst finding of any.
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
    accuracy_range: Interval = field(default_factory=lambda: Interval(0.0, 0.0, 1.0))
    readable_kind: ChangeKind = "unchanged"
    changed_share: float | None = None
    changed_share_interval: Interval | None = None
    looks_like: Literal["style", "content"] | None = None
    unfamiliar: list[Any] = field(default_factory=list, repr=False)
    unreadable: list[str] = field(default_factory=list)
    unjudged: float = 0.0
    rules: dict[str, RuleFinding] = field(default_factory=dict)
    min_accuracy: float | None = None
    guesses: list[int] = field(default_factory=list)
    ordinary: list[int] = field(default_factory=list)
    files: list[Path] | None = field(default=None, repr=False)
    parts: dict[str, "Verdict | None"] = field(default_factory=dict, repr=False)

    @property
    def changed(self) -> bool:
        """Whether the images or the prevalence were found to differ from the reference's, in the whole or any part."""
        return any(one.kind != "unchanged" for one in (self, *filter(None, self.parts.values())))

    @property
    def is_too_inaccurate(self) -> bool:
        """Whether the accuracy is below `min_accuracy`: as measured, or else as estimated.

        After a change of the images, and for an adapted model, the estimate errs high, so its range's low end counts.
        """
        errs_high = self.readable_kind == "images" or self.reference_is_estimated
        estimate = self.accuracy_range.low if errs_high else self.accuracy
        accuracy = estimate if self.measured_accuracy is None else self.measured_accuracy.value
        return self.min_accuracy is not None and accuracy < self.min_accuracy

    @property
    def status(self) -> int:
        """The command's exit status: the first that applies, to the whole or to any of its parts.

        6 if the accuracy is too low, 5 if labels refute a rule, 4 if the images have changed, 3 if the prevalence has
        moved, 5 if a rule was fitted on other images, and otherwise 0.
        """
        verdicts = [self, *filter(None, self.parts.values())]
        found = {finding for one in verdicts for finding in (one.kind, *one.rules.values())}
        if any(one.is_too_inaccurate for one in verdicts):
            return 6
        statuses = {"refuted": 5, "images": 4, "class_shares": 3, "other_images": 5}
        return next((status for finding, status in statuses.items() if finding in found), 0)

    def to_dict(self) -> dict[str, Any]:
        """Turn the verdict into plain values, as `check --json` prints them.

        Returns:
            The attributes by name, with files for places where they are known.
        """
        names = ["changed", "status", *(entry.name for entry in fields(self))]
        content = {name: getattr(self, name) for name in names if name != "files"}
        content |= {name: value._asdict() for name, value in content.items() if isinstance(value, Interval)}
        if self.files is not None:
            content["unfamiliar"] = list(map(str, self.unfamiliar))
            for name in ("to_label", "unusual", "ordinary"):
                content[name] = [str(self.files[place]) for place in content[name]]
        return content | {"parts": {name: part and part.to_dict() for name, part in self.parts.items()}}

    def __str__(self) -> str:
        table = ["", markdown_table(*table_of_parts(self), 2)] if self.parts else []
        return "\n".join([*sentences(self), *table])


def sentences(verdict: Verdict) -> list[str]:
    """The verdict in words. The first is its headline."""
    lines = [*_headlines(verdict), *_about_change(verdict), *_about_accuracy(verdict)]
    if verdict.is_too_inaccurate:
        lines.append(f"That falls short of the lowest accuracy that you asked for, {verdict.min_accuracy:.1%}.")
    if verdict.images < GOOD_COUNT:
        lines.append(f"With only {verdict.images} images, the estimates are rough. {GOOD_COUNT} would do better.")
    if verdict.reference_images < GOOD_COUNT and not verdict.reference_is_estimated:
        lines.append(
            f"The reference has only {verdict.reference_images} images, so the estimates are rough. Calibrate on "
            f"{GOOD_COUNT} or more, or give them as --reference-data."
        )
    return lines + [_FINDINGS[finding].format(_RULES[rule]) for rule, finding in verdict.rules.items()]


def _headlines(verdict: Verdict) -> list[str]:
    """What needs attention comes first: in the whole traffic, or else in one of its folders."""
    notable = [f"{name} ({_found(part)})" for name, part in verdict.parts.items() if part and part.status]
    lines = [f"Look at {'; '.join(notable)}."] if notable else []
    if verdict.unreadable:
        lines.append(f"{len(verdict.unreadable):,} of the files or folders cannot be read, which counts as a change.")
    if verdict.readable_kind != "unchanged":
        return [_HEADLINES[verdict.readable_kind], *lines]
    if lines:
        return [*lines, f"No other change was found{' in the folders together' if verdict.parts else ''}."]
    if verdict.status:
        return [f"No change was found, but the check fails because of {_found(verdict)}."]
    return [_HEADLINES["unchanged"]]


def _found(verdict: Verdict) -> str:
    """The reasons for a status other than 0, in a few words."""
    reasons = {
        "changed images": verdict.readable_kind == "images",
        "a moved prevalence": verdict.readable_kind == "class_shares",
        "unreadable files": verdict.unreadable,
        "a refuted rule": "refuted" in verdict.rules.values(),
        "a rule for other images": "other_images" in verdict.rules.values(),
        "too low an accuracy": verdict.is_too_inaccurate,
    }
    return " and ".join(reason for reason, applies in reasons.items() if applies) or "no change"


def table_of_parts(verdict: Verdict) -> tuple[list[str], list[list[str]]]:
    """The header and the rows of a table with a row for each folder."""
    rows = []
    for name, part in verdict.parts.items():
        if part is None:
            rows.append([name, "too few images to test", "", "", "", ""])
            continue
        share = part.changed_share_interval
        changed = "" if share is None else f"{share.value:.0%} ({share.low:.0%} to {share.high:.0%})"
        _, low, high = part.accuracy_range
        counts = f"{part.images:,}", f"{len(part.unreadable):,}"
        rows.append([name, _found(part), *counts, changed, f"{part.accuracy:.0%} ({low:.0%} to {high:.0%})"])
    return ["Folder", "Found", "Images", "Unreadable", "Changed", "Estimated accuracy"], rows


def _about_change(verdict: Verdict) -> list[str]:
    lines, share = [], verdict.changed_share_interval
    if verdict.readable_kind == "class_shares":
        moves = [f"{name} from {old:.0%} to {new:.0%}" for name, old, new in largest_moves(verdict)[:3]]
        lines.append(f"The largest moves: {'; '.join(moves)}.")
    if share is None:
        return [
            *lines,
            "The reference is of an old kind, which cannot see a change of part of the traffic. Renew it with "
            "`fgr-accel calibrate --data`, or give --reference-data.",
        ]
    if verdict.readable_kind != "images":
        lines.append(
            f"A change of up to {share.high:.0%} of the images could have been missed, and so could any change that "
            "leaves them looking ordinary to the model."
        )
    elif share.value < 0.02:
        lines.append("The traffic as a whole has moved, though few single images stand out.")
    else:
        lines.append(
            f"About {share.value:.0%} of the traffic is unlike the reference (95% interval: {share.low:.0%} to "
            f"{share.high:.0%}). More may have changed and still look ordinary to the model."
        )
    if verdict.readable_kind == "images":
        lines += [_LOOKS[verdict.looks_like]] if verdict.looks_like else []
        lines.append(
            f"{len(verdict.unfamiliar):,} of the {verdict.images:,} images are unfamiliar, where about "
            f"{round(UNFAMILIAR * verdict.images):,} would be usual."
        )
    if verdict.unjudged >= 0.01:
        lines.append(
            f"{verdict.unjudged:.0%} of the images seem to be of classes that the reference lacks, and were not tested."
        )
    return lines


def _about_accuracy(verdict: Verdict) -> list[str]:
    """What was measured comes first, and overrules the estimate."""
    before = f"{'an estimated ' if verdict.reference_is_estimated else ''}{verdict.reference_accuracy:.0%}"
    against = f"against {before} on the reference images. The model's mean confidence is {verdict.confidence:.0%}."
    if (measured := verdict.measured_accuracy) is None:
        _, low, high = verdict.accuracy_range
        caveat = f"That is an estimate from no labels, with a range from {low:.0%} to {high:.0%}."
        if verdict.readable_kind == "images":
            caveat += " It tends to be too high, and the truth can lie below that range."
            worst = (1 - (verdict.changed_share or 0)) * verdict.reference_accuracy
            if 0.2 < worst < low:
                caveat += f" If all the changed images were wrong, it would be about {worst:.0%}."
        elif verdict.reference_is_estimated:
            caveat += " It rests on what `adapt` estimated, which may be far too high. --labelled measures it."
        return [f"Expect an accuracy near {verdict.accuracy:.0%}, {against}", caveat]
    refuted = "" if measured.low <= verdict.accuracy <= measured.high else " The labels refute it."
    return [
        f"On the {verdict.labelled_images:,} labelled images the accuracy is {measured.value:.0%}, {against}",
        f"If they were drawn at random, the accuracy lies between {measured.low:.0%} and {measured.high:.0%}, with 95% "
        f"confidence. The estimate without labels is {verdict.accuracy:.0%}.{refuted}",
    ]


def largest_moves(verdict: Verdict) -> list[tuple[str, float, float]]:
    """Each class with its old and its new prevalence, the largest move first."""
    moves = zip(verdict.classes, verdict.reference_shares, verdict.class_shares, strict=True)
    return sorted(moves, key=lambda move: -abs(move[2] - move[1]))
