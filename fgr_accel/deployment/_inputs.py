"""Runs the model for `check` and `adapt`, and refuses what they cannot work with."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fgr_accel._core.arrays import IGNORE
from fgr_accel._core.classes import warn_if_near_chance
from fgr_accel.deployment._change import is_other_traffic, strangeness
from fgr_accel.metrics import Interval
from fgr_accel.reference._reference import GOOD_COUNT, Reference
from fgr_accel.reference._sample import Sample, batch_samples
from fgr_accel.workflow._images import Source, open_images

FEWEST_IMAGES, FEWEST_LABELS = 50, 10


@dataclass
class Traffic:
    """A random `sample` of some images, and all their `strangeness`, `places` in the source and `files`."""

    sample: Sample
    strangeness: Tensor
    places: Tensor
    files: list[Path] | None
    unreadable: list[str]

    def require_enough(self) -> "Traffic":
        if len(self.places) < FEWEST_IMAGES:
            raise ValueError(
                f"{len(self.places)} images are too few. Give at least {FEWEST_IMAGES} different ones, and "
                f"{GOOD_COUNT} for a steady estimate."
            )
        return self

    def followed_by(self, other: "Traffic") -> "Traffic":
        later = replace(other.sample, rows=other.sample.rows + len(self.places))
        return Traffic(
            Sample.drawn([self.sample, later]),
            torch.cat([self.strangeness, other.strangeness]),
            torch.cat([self.places, other.places + self.places[-1] + 1]),
            None if self.files is None or other.files is None else self.files + other.files,
            self.unreadable + other.unreadable,
        )


def read_traffic(model: nn.Module, reference: Reference, source: Source) -> Traffic:
    """Run the model over unlabelled images."""
    _require(reference).check_model(model)
    loader, scores = open_images(source, model, labelled=False, keep_calibrated=True), []

    def scored(batches: Iterable[Sample]) -> Iterator[Sample]:
        for batch in batches:
            scores.extend(strangeness(reference, batch).tolist())
            yield batch

    sample = Sample.drawn(scored(batch_samples(model, loader, labelled=False)))
    places = torch.tensor(getattr(loader, "positions", None) or range(len(scores)))
    return Traffic(sample, torch.tensor(scores), places, loader.files, loader.unreadable)


def open_labelled(model: nn.Module, reference: Reference, source: Source) -> Any:
    """An adapted model is too good on the images that it was adapted to, so those are left out."""
    return open_images(source, model, keep_calibrated=not _require(reference).estimated, no_class=True)


def labelled_sample(
    model: nn.Module, loader: Iterable[Any] | None, reference: Reference, traffic: Sample, *, no_class: bool = False
) -> Sample | None:
    """The images from `open_labelled`, which must be like the traffic. `no_class` keeps those that show no class."""
    if loader is None:
        return None
    sample = Sample.drawn(batch_samples(model, loader, labelled=True))
    sample = sample[sample.labels != IGNORE]
    if (count := len(sample if no_class else sample.with_labels())) < FEWEST_LABELS:
        raise ValueError(f"{count} labelled images are too few. Give at least {FEWEST_LABELS}, and better 50.")
    if is_other_traffic(reference, traffic, sample):
        raise ValueError(
            "The labelled images do not look like the traffic, so their accuracy says nothing about it. Label random "
            "images of the traffic itself, such as those that `check` chooses."
        )
    of_a_class, gate = sample.with_labels(), reference.familiarity
    # On unfamiliar images, a model near chance needs no other explanation.
    if len(of_a_class) and (gate is None or gate(of_a_class.recorded).float().mean() > 0.75):
        warn_if_near_chance(of_a_class.predictions, of_a_class.labels, getattr(model, "labels", None))
    return sample if no_class else of_a_class


def measured_accuracy(right: Tensor) -> Interval:
    """The fraction of the mask `right` [N] that is true, with its exact 95% interval."""
    from scipy.stats import binomtest

    count = int(right.sum())
    return Interval(count / len(right), *map(float, binomtest(count, len(right)).proportion_ci()))


def _require(reference: Any) -> Reference:
    if not isinstance(reference, Reference):
        raise ValueError(
            f"A Reference is needed, got {type(reference).__name__}. If the checkpoint has none, make one with "
            "Reference().fit(model, held_out_loader)."
        )
    return reference
