"""Applies the rule for which images a step may use to a task's splits."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from accelerate.utils import gather_object

from fgr_accel._core.arrays import Array
from fgr_accel.data._digests import ImageDigests
from fgr_accel.data._images import Images
from fgr_accel.workflow._loaders import Selection

TRAINING = "training"


def hashes_of(images: Images, accelerator: Any) -> Array:
    """The hash [N] of each image. The processes share the decoding, so all of them must call this."""
    parts = np.array_split(np.arange(len(images)), accelerator.num_processes)
    return np.concatenate(gather_object([images.subset(parts[accelerator.process_index]).digests()]))


def usable_images(hashes: Mapping[str, Array], seen: ImageDigests, say: Callable[[str], None]) -> dict[str, Array]:
    """For each split, a mask [N] of the images that it may use.

    Args:
        hashes: Those of each split's images. An image that is in several splits stays in the first. Within the split
            `TRAINING`, copies stay, since they may be meant to weigh a class.
        seen: The images that the starting model has seen. Only `TRAINING` keeps those that it was trained on.
        say: Prints how many copies were left out.
    """
    once, masks = Selection(ImageDigests()), {}
    for name, values in hashes.items():
        selection = Selection(ImageDigests() if name == TRAINING else seen, keep_calibrated=name == "validation")
        mask = np.array([selection.admits(value) and once.admits(value) for value in values.tolist()])
        selection.finish(f"the {name} split")
        masks[name] = np.isin(values, values[mask]) if name == TRAINING else mask
        if not mask.any():
            raise ValueError(f"Every image of the {name} split is in another split too. Give splits that differ.")
        if copies := int((~masks[name] & ~np.isin(values, list(selection.seen))).sum()):
            say(f"Left out {copies:,} of the {len(values):,} images of the {name} split, which are copies of others.")
    return masks
