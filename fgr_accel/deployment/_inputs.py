"""Runs the model for `check` and `adapt`, and refuses what they cannot work with."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from fgr_accel._core.classes import warn_if_near_chance
from fgr_accel.deployment._change import is_other_traffic
from fgr_accel.reference._reference import Reference
from fgr_accel.reference._sample import Sample, batch_samples

FEWEST_IMAGES, FEWEST_LABELS = 50, 10
GOOD_COUNT = 300  # of images, in the traffic and in the reference, from which estimates are steady


def traffic_sample(model: nn.Module, reference: Reference, loader: Iterable[Any]) -> tuple[Sample, int]:
    """A random sample of the loader's images, and the number of all. Labels are not read."""
    if not isinstance(reference, Reference):
        raise ValueError(
            f"A Reference is needed, got {type(reference).__name__}. If the checkpoint has none, make one with "
            "Reference().fit(model, held_out_loader)."
        )
    reference.check_model(model)
    sample = Sample.drawn(batch_samples(model, loader, labelled=False))
    total = len(sample)
    if total < FEWEST_IMAGES:
        raise ValueError(
            f"{total} images are too few. Give at least {FEWEST_IMAGES}, and {GOOD_COUNT} for a steady estimate."
        )
    return sample, total


def labelled_sample(
    model: nn.Module, loader: Iterable[Any] | None, reference: Reference, traffic: Sample
) -> Sample | None:
    """The labelled images, which must be like the traffic."""
    if loader is None:
        return None
    sample = Sample.drawn(batch_samples(model, loader, labelled=True)).with_labels()
    if len(sample) < FEWEST_LABELS:
        raise ValueError(f"{len(sample)} labelled images are too few. Give at least {FEWEST_LABELS}, and better 50.")
    if is_other_traffic(reference, traffic, sample):
        raise ValueError(
            "The labelled images do not look like the traffic, so their accuracy says nothing about it. Label random "
            "images of the traffic itself, such as those that `check` chooses."
        )
    warn_if_near_chance(sample.predictions, sample.labels, getattr(model, "labels", None))
    return sample
