"""Runs the model for `check` and `adapt`, and refuses what they cannot work with."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from fgr_accel._traffic import Reference, Sample, observe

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
    sample, total = observe(model, loader, labelled=False)
    if total < FEWEST_IMAGES:
        raise ValueError(
            f"{total} images are too few. Give at least {FEWEST_IMAGES}, and {GOOD_COUNT} for a steady estimate."
        )
    return sample, total


def labelled_sample(model: nn.Module, loader: Iterable[Any] | None) -> Sample | None:
    if loader is None:
        return None
    sample = observe(model, loader, labelled=True)[0].with_labels()
    if len(sample) < FEWEST_LABELS:
        raise ValueError(f"{len(sample)} labelled images are too few. Give at least {FEWEST_LABELS}, and better 50.")
    return sample
