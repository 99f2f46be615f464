"""Keeps the images that a model has seen out of the sets that it is calibrated and scored on."""

import warnings
from typing import Any

import numpy as np
from accelerate.utils import gather_object

from fgr_accel._core.arrays import Array
from fgr_accel.data._images import Images


class SplitDigests:
    """The digests of the images of a task's splits. Each split is decoded for this at most once.

    The processes share that work, so all of them must make the first call for a split.
    """

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._known: dict[int, tuple[Images, Array]] = {}

    def of(self, images: Images) -> Array:
        if id(images) not in self._known:
            shares = np.array_split(np.arange(len(images)), self._accelerator.num_processes)
            mine = images.subset(shares[self._accelerator.process_index]).digests()
            self._known[id(images)] = images, np.concatenate(gather_object([mine]))
        return self._known[id(images)][1]

    def without(self, images: Images, seen: Array, split: str, what: str) -> Images:
        """`images` less those whose digests are in `seen`, with a warning. It refuses if none is left.

        Args:
            images: One split.
            seen: The digests to leave out.
            split: The split's name, for the message.
            what: What happened to those images, as in "the checkpoint was trained on".
        """
        if not len(seen):
            return images
        digests = self.of(images)
        new = ~np.isin(digests, seen)
        if new.all():
            return images
        if not new.any():
            raise ValueError(f"All {len(images):,} {split} images are ones that {what}. Give data that is new to it.")
        warnings.warn(f"Left out {(~new).sum():,} of {len(images):,} {split} images, which {what}.", stacklevel=2)
        rest = images.subset(np.flatnonzero(new))
        self._known[id(rest)] = rest, digests[new]
        return rest

    def copies(self, images: Images, *others: Images) -> int:
        """How many of `images` also occur in any of `others`."""
        return int(np.isin(self.of(images), np.concatenate([self.of(other) for other in others])).sum())

    def warn_of_copies(self, train: Images, validation: Images, tests: dict[str, Any]) -> None:
        """Count the held-out images that are copies of images that fit the model or its calibrator."""
        counts = [(self.copies(validation, train), len(validation), "validation", "training")]
        for name, images in tests.items():
            counts.append((self.copies(images, train, validation), len(images), name, "training or validation"))
        found = [
            f"{count:,} of {total:,} {name} images are copies of {source} images"
            for count, total, name, source in counts
            if count
        ]
        if found and self._accelerator.is_main_process:
            warnings.warn(
                f"{'; '.join(found)}. The results will look better than they are; remove the copies.", stacklevel=2
            )
