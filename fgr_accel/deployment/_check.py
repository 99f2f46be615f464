"""Has the traffic changed, which images are unfamiliar, and how accurate is the model on it?"""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

import numpy as np
from torch import Tensor, nn

from fgr_accel.data._image_files import image_files
from fgr_accel.decisions._base import Decision
from fgr_accel.deployment._change import counts_differ, find_change
from fgr_accel.deployment._inputs import (
    FEWEST_IMAGES,
    Traffic,
    labelled_sample,
    measured_accuracy,
    open_labelled,
    read_traffic,
)
from fgr_accel.deployment._verdict import RuleFinding, Verdict
from fgr_accel.metrics import Interval
from fgr_accel.reference._estimate import estimate_accuracy
from fgr_accel.reference._reference import Reference
from fgr_accel.reference._sample import Sample
from fgr_accel.workflow._images import Source
from fgr_accel.workflow._loaders import NoReadableImageError
from fgr_accel.workflow._models import Model, as_calibrated

_TO_LABEL, _MOST_UNUSUAL, _ORDINARY = 50, 24, 8
_RULE_LEVEL, _REFUTING_LEVEL = 0.001, 0.025


def check(
    model: Model,
    reference: Reference,
    loader: Source | Mapping[str, Source],
    *,
    labelled: Source | None = None,
    min_accuracy: float | None = None,
) -> Verdict:
    """Compare unlabelled traffic with the reference. The model runs once over it, and few features are held at a time.

    Each image is scored by its style, its features and its logits. The images count as changed if too many of those
    scores are high, or if the mean style or the mean features have moved, by more than sampling and another prevalence
    of the classes explain. If they have not, the counts of the predicted classes are compared, and EM estimates the new
    prevalence. All these tests together raise a false alarm at most about one time in fifty. With thousands of images,
    they also report a change that is too small to matter.

    Args:
        model: A classifier whose last layer is linear: a module, a `Calibrated`, a `Checkpoint`, a folder or a Hub id.
        reference: That model's `Reference`.
        loader: At least 50 images, and best 300 or more, in any form that `open_images` takes. Labels are not read.
            Every image is scored, and the tests rest on a random sample of at most 4,000. A list of folders, or a dict
            of any sources by name, also gives a verdict on each, with that rate of false alarms for all together.
        labelled: Random images of the same traffic with their labels, to measure the accuracy and test the model's
            rules on. An image of no class has the label −1, or lies in the folder `_none`.
        min_accuracy: The lowest acceptable accuracy, which `Verdict.status` then tests.

    Returns:
        The `Verdict`, with `changed`, `kind`, `changed_share`, `unfamiliar` and the estimated `accuracy`.

    Examples:
        >>> from fgr_accel.deployment import Reference
        >>> labels = torch.arange(600) % 2
        >>> images = torch.randn(600, 8) + torch.eye(1, 8) * (4 * labels[:, None] - 2)
        >>> model = torch.nn.Linear(8, 1)
        >>> _ = model.load_state_dict({"weight": torch.eye(1, 8), "bias": torch.zeros(1)})
        >>> reference = Reference().fit(model, [(images[:300], labels[:300])])
        >>> images[300:360] += 5
        >>> verdict = check(model, reference, [images[300:]])
        >>> verdict.kind, round(verdict.changed_share, 1), verdict.unfamiliar[0] < 60
        ('images', 0.2, True)
    """
    if min_accuracy is not None and not 0 <= min_accuracy <= 1:
        raise ValueError(f"--min-accuracy must lie between 0 and 1, such as 0.85; got {min_accuracy!r}.")
    model = model if isinstance(model, nn.Module) else as_calibrated(model)
    few = None if labelled is None else open_labelled(model, reference, labelled)
    sources, whole = named_parts(loader), None
    parts: dict[str, Verdict | None] = dict.fromkeys(sources if len(sources) > 1 else ())
    looks, blank = len(parts) + 1, []
    for name, source in sources.items():
        traffic = _read_part(model, reference, source) if parts else read_traffic(model, reference, source)
        if traffic is None:
            blank.append(f"{name} holds no readable image.")
            continue
        whole = traffic if whole is None else whole.followed_by(traffic)
        if parts and len(traffic.places) >= FEWEST_IMAGES:
            parts[name] = judge(model, reference, traffic, looks=looks, least=min_accuracy if few is None else None)
    if whole is None:
        raise ValueError(" ".join(blank))
    whole.unreadable = blank + whole.unreadable
    known = labelled_sample(model, few, reference, whole.require_enough().sample, no_class=True)
    return judge(model, reference, whole, known=known, looks=looks, least=min_accuracy, parts=parts)


def named_parts(source: Any) -> Mapping[str, Any]:
    """Several folders by their names, or any other source as one part without a name."""
    if isinstance(source, Mapping) and source:
        return source
    if isinstance(source, list | tuple) and len(source) > 1 and all(map(_is_folder, source)):
        return {os.fspath(folder): folder for folder in source}
    return {"": source}


def is_empty_folder(source: Any) -> bool:
    return _is_folder(source) and not image_files(Path(source).expanduser())


def _is_folder(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).expanduser().is_dir()


def _read_part(model: nn.Module, reference: Reference, source: Source) -> Traffic | None:
    """None for a folder without a readable image, as a dead camera leaves it."""
    with contextlib.suppress(NoReadableImageError):
        return None if is_empty_folder(source) else read_traffic(model, reference, source)
    return None


def judge(
    model: nn.Module,
    reference: Reference,
    traffic: Traffic,
    *,
    known: Sample | None = None,
    looks: int = 1,
    least: float | None = None,
    parts: dict[str, Verdict | None] | None = None,
) -> Verdict:
    """The verdict on one of `looks` traffics, with the labelled images `known` and the `least` accuracy."""
    sample, summary, familiarity = traffic.sample, reference.statistics, reference.familiarity
    change = find_change(reference, sample, looks)
    kind, share = "images" if traffic.unreadable else change.kind, change.changed
    if share is not None:
        broken = len(traffic.unreadable) / (len(traffic.unreadable) + len(traffic.places))
        share = Interval(*(broken + (1 - broken) * value for value in share))
    order = traffic.strangeness.argsort(descending=True, stable=True)
    unfamiliar = order[: int((traffic.strangeness > familiarity.limit.cpu()).sum()) if familiarity else 0].tolist()
    places, to_label = traffic.places, sample[sample.rows[:_TO_LABEL].argsort()]
    ordinary = sample.rows[traffic.strangeness[sample.rows] <= traffic.strangeness.median()][:_ORDINARY]
    rules = {name: rule for name in ("accept", "sets") if isinstance(rule := getattr(model, name, None), Decision)}
    gate = getattr(model, "reference", None) or reference  # a joint rule is served with the model's own
    findings = {}
    for name, rule in rules.items():
        found = [part.rules[name] for part in (parts or {}).values() if part]
        found.append(_finding(rule, gate, sample, known, change.kind, bool(familiarity), looks))
        findings[name] = min(found, key=get_args(RuleFinding).index)
    holds = {name: finding == "no_sign" for name, finding in findings.items()}
    if parts and sum(sizes := [part.images if part else 0 for part in parts.values()]) == len(places):
        ranges = [part.accuracy_range for part in parts.values() if part]  # each change is better judged by itself
        estimate = Interval(*np.average(ranges, 0, list(filter(None, sizes))).tolist())
    else:
        estimate = estimate_accuracy(summary, familiarity, sample, change.kind, change.shares).accuracy
    if reference.accuracy_range is not None:  # adapting to some traffic does not make its accuracy any better known
        low, high = reference.accuracy_range
        estimate = Interval(estimate.value, min(estimate.low, low), max(estimate.high, high))
    return Verdict(
        kind=kind,
        readable_kind=change.kind,
        changed_share=None if share is None else share.value,
        changed_share_interval=share,
        looks_like=change.looks_like,
        unfamiliar=[traffic.files[row] for row in unfamiliar] if traffic.files else places[unfamiliar].tolist(),
        unreadable=traffic.unreadable,
        unjudged=change.unjudged,
        accuracy=estimate.value,
        accuracy_range=estimate,
        confidence=float(sample.confidences.mean()),
        images=len(places),
        distance=change.distance,
        distance_limit=change.limit,
        class_shares=change.shares.tolist(),
        reference_shares=(summary.class_counts / summary.images).tolist(),
        reference_accuracy=float(summary.served_accuracy),
        reference_images=reference.images,
        reference_is_estimated=reference.estimated,
        classes=getattr(model, "labels", None) or [str(index) for index in range(len(change.shares))],
        rules=findings,
        threshold_holds=holds.get("accept"),
        sets_hold=holds.get("sets"),
        measured_accuracy=None if known is None else measured_accuracy(known.predictions == known.labels),
        labelled_images=0 if known is None else len(known),
        min_accuracy=least,
        to_label=places[to_label.rows].tolist(),
        guesses=to_label.predictions.tolist(),
        unusual=places[order[:_MOST_UNUSUAL]].tolist(),
        ordinary=places[ordinary].tolist(),
        files=traffic.files,
        parts=parts or {},
    )


def _finding(
    rule: Decision, gate: Reference, traffic: Sample, known: Sample | None, kind: str, is_tested: bool, looks: int
) -> RuleFinding:
    """`is_tested` says whether a change of part of the traffic was looked for."""
    from scipy.stats import binom, fisher_exact

    def familiar(sample: Sample) -> Tensor | None:
        return gate.familiarity(sample.recorded) if gate.familiarity else None

    is_accept, is_per_class = rule.kind == "accept", rule.settings.get("per_class")
    if known is not None:
        decided = rule(known.log_probs, familiar(known))
        if is_accept:
            right = (known.predictions == known.labels)[decided]
        else:
            right = decided[known.labels >= 0].gather(1, known.with_labels().labels[:, None])
        promise = rule.settings["precision" if is_accept else "coverage"]
        if binom.cdf(int(right.sum()), len(right), promise) < _REFUTING_LEVEL:
            return "refuted"
    if kind == "images" or (kind == "class_shares" and not is_per_class):
        return "changed"
    if rule.profile is None or not is_tested:
        return "untested"
    # A threshold's precision depends on the accepted images alone. Traffic on which a rule is surer does no harm.
    before, now = rule.profile, rule.counted(traffic.log_probs, familiar(traffic))
    classes = [counts[0] if is_accept else counts.sum(0) for counts in (before, now)]
    if counts_differ(classes[0], classes[1], _RULE_LEVEL / looks):
        return "no_sign" if is_per_class else "other_images"
    is_less_sure = fisher_exact([before.sum(1).tolist(), now.sum(1).tolist()], "greater").pvalue < _RULE_LEVEL / looks
    return "other_images" if is_less_sure else "no_sign"
