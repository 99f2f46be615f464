"""Digests of images, by which a checkpoint knows its training and calibration images again."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from fgr_accel._core.arrays import Array
from fgr_accel._core.files import read_stamped, write_tensors
from fgr_accel.data._images import digest_of_rgb, to_rgb


@dataclass(frozen=True, eq=False)
class ImageDigests:
    """The images that a model was trained on and that its calibrator was fitted on, as 8 bytes for each.

    A digest is taken of the decoded pixels, so a renamed or losslessly converted copy has the same one. A resized or
    recompressed copy does not.

    Args:
        trained: The digests of the training images, int64 of shape [N]. Empty if they are not known.
        calibrated: The digests of the calibration images, int64 of shape [M]. Empty if they are not known.
        referenced: Those of any other images that are in its reference, such as a recipe's test images.

    Examples:
        >>> from PIL import Image
        >>> red, blue = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
        >>> known = ImageDigests(trained=ImageDigests.of([red]))
        >>> known.was_trained_on(ImageDigests.of([blue, red.convert("RGBA")])).tolist()
        [False, True]
    """

    trained: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    calibrated: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    referenced: Array = field(default_factory=lambda: np.zeros(0, np.int64))

    @staticmethod
    def of(images: Iterable[Image.Image]) -> Array:
        """Take the digest of each image.

        Args:
            images: PIL images as they were decoded, before any resizing or augmentation.

        Returns:
            The digests, int64 of shape [N].
        """
        return np.array([digest_of_rgb(np.asarray(to_rgb(image))) for image in images], np.int64)

    def was_trained_on(self, digests: Array) -> Array:
        """Find the training images.

        Args:
            digests: The result of `of`, of shape [N].

        Returns:
            For each, whether the model was trained on it: bool of shape [N].
        """
        return np.isin(digests, self.trained)

    def was_calibrated_on(self, digests: Array) -> Array:
        """Find the calibration images.

        Args:
            digests: The result of `of`, of shape [N].

        Returns:
            For each, whether the calibrator was fitted on it: bool of shape [N].
        """
        return np.isin(digests, self.calibrated)


def write_digests(path: Path, digests: ImageDigests) -> None:
    tensors = {
        role: torch.from_numpy(np.unique(np.asarray(values, np.int64))) for role, values in vars(digests).items()
    }
    write_tensors(path, "image_digests", tensors, {})


def read_digests(path: Path) -> ImageDigests:
    """Empty ones if there is no such file."""
    if not path.is_file():
        return ImageDigests()
    tensors, _ = read_stamped(path, "image_digests")
    if not {"trained", "calibrated"} <= tensors.keys():
        raise ValueError(f"{path} lacks its lists of images. Copy it again, or remove it.")
    return ImageDigests(**{role: tensors[role].numpy().copy() for role in tensors.keys() & vars(ImageDigests())})
