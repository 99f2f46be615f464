"""Converts between normalised images and pixel values, and checks that images fit their mean and std.

Code that perturbs images undoes the normalisation and clamps to the pixel range, so a wrong mean or std ruins them.
"""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fgr_accel._core.devices import send

Channels = float | Iterable[float] | None

# Random erasing fills up to a third of an image, and far less of a batch, with values that may be out of range.
_MOST_OUTSIDE_IN_AN_IMAGE, _MOST_OUTSIDE_IN_A_BATCH = 0.35, 0.2
_FEWEST_IN_A_BATCH, _MOST_READ = 8, 64


def as_list(value: Any) -> list[Any]:
    """The values of a number, a sequence, an array or a tensor."""
    value = value.reshape(-1).tolist() if hasattr(value, "reshape") else value
    return list(value) if isinstance(value, Iterable) else [value]


class Normalisation(NamedTuple):
    """The mean and std of each channel, or one for all. They apply to float tensors; uint8 runs from 0 to 255."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    @classmethod
    def of(cls, mean: Channels, std: Channels) -> Self:
        """From a constructor's two arguments, which are checked. Without them, images lie in [0, 1]."""
        if (mean is None) != (std is None):
            raise ValueError("Give both mean and std, or neither for images in [0, 1].")
        given = cls() if mean is None else cls(tuple(map(float, as_list(mean))), tuple(map(float, as_list(std))))
        if not all(0 < value < math.inf for value in given.std):
            raise ValueError(f"std must be positive, got {std!r}.")
        return given

    def to_pixels(self, images: Tensor, white: float = 1) -> Tensor:
        """A new float32 tensor [..., C, H, W] in which black is 0 and white is `white`. It is not clamped."""
        offset, scale, _, _ = _pixel_scale(self, images.is_floating_point(), white, images.device)
        return torch.addcmul(offset, images.float(), scale)

    def from_pixels(self, pixels: Tensor, like: Tensor, white: float = 1) -> Tensor:
        """The inverse of `to_pixels(like, white)`, in float32."""
        _, _, offset, scale = _pixel_scale(self, like.is_floating_point(), white, pixels.device)
        values = torch.addcmul(offset, pixels, scale)
        return values if like.is_floating_point() else values.round_()

    def check_shape(self, images: Tensor, owner: str) -> None:
        """Refuse `images` unless they are [..., C, H, W] with suitable channels. `owner` is named in the message."""
        if not images.is_floating_point() and images.dtype != torch.uint8:
            raise TypeError(f"{owner} takes a uint8 or float tensor, got {images.dtype}. Convert it first.")
        if images.ndim < 3 or images.shape[-3] not in (1, 3):
            raise ValueError(
                f"{owner} takes tensors shaped [..., C, H, W] with 1 or 3 channels, got {list(images.shape)}. If the "
                "channels are on another axis, permute them."
            )
        for name, values in (("mean", self.mean), ("std", self.std)):
            if images.is_floating_point() and len(values) not in (1, images.shape[-3]):
                raise ValueError(f"{name} has {len(values)} values, but the images have {images.shape[-3]} channel(s).")

    def check_range(self, images: Tensor, owner: str, first: bool = True) -> None:
        """Refuse images whose values do not fit. This synchronises with the device.

        Args:
            images: [..., C, H, W], of which a sample is read.
            owner: what was given the mean and std, for the message.
            first: whether these are the first images. A check that runs on every batch meets each rare batch sooner
                or later, so it refuses only the plain cases.
        """
        if not images.is_floating_point() or not images.numel() or images.is_meta:
            return
        values = images.detach().reshape(-1, *images.shape[-3:])[:_MOST_READ, :, ::2, ::2].cpu().float()
        pixels, is_strict = self.to_pixels(values), first and len(values) >= _FEWEST_IN_A_BATCH
        distances = (pixels - 0.5).abs_()
        outside = float((distances > 0.55).float().mean())
        if outside > (_MOST_OUTSIDE_IN_A_BATCH if is_strict else _MOST_OUTSIDE_IN_AN_IMAGE) or distances.max() > 10:
            raise ValueError(
                f"The images' range does not fit mean={self.mean} and std={self.std}: they run from "
                f"{float(values.min()):.3g} to {float(values.max()):.3g}, and {outside:.0%} of their values would be "
                f"clamped. Give {owner} the mean and std that the images are normalised with, or neither for [0, 1]."
            )
        if first and min(self.mean) > 0 and _were_never_normalised(values, pixels, is_strict):
            raise ValueError(
                f"The images lie in [0, 1], and do not look normalised with mean={self.mean} and std={self.std}. "
                f"Normalise them first, or give {owner} no mean and std."
            )


@lru_cache(64)
def _pixel_scale(given: Normalisation, is_float: bool, white: float, device: torch.device) -> tuple[Tensor, ...]:
    """The offset and the scale [C, 1, 1] that lead to pixel values, and those that lead back."""
    mean, std = given if is_float else ((0.0,), (1 / 255,))
    offset, scale = white * np.array(mean), white * np.array(std)
    return tuple(send(values, device)[:, None, None] for values in (offset, scale, -offset / scale, 1 / scale))


def _were_never_normalised(values: Tensor, pixels: Tensor, is_batch: bool) -> bool:
    """Pale images can lie in [0, 1] after normalisation too. The 8-bit levels that they came from tell them apart."""
    if values.min() < 0 or values.max() > 1 or _are_8_bit_levels(pixels):
        return False
    return _are_8_bit_levels(values) or (is_batch and bool(((values > 0) & (values < 0.05)).any()))


def _are_8_bit_levels(values: Tensor) -> bool:
    levels = 255 * values.unique()
    return len(levels) >= 16 and bool(((levels - levels.round()).abs() < 0.02).float().mean() > 0.9)
