"""Noise, colour and compression."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fgr_accel._core.arrays import Array
from fgr_accel._core.dct import jpeg_round_trip
from fgr_accel.data._corruptions._tools import Random, along_both_axes, colour


def gaussian_noise(images: Tensor, random: Random, spread: float) -> Tensor:
    return images + spread * random.normal(*images.shape)


def shot_noise(images: Tensor, random: Random, photons: float) -> Tensor:
    return torch.poisson((images * photons).cpu(), random.generator).to(images.device) / photons


def impulse_noise(images: Tensor, random: Random, share: float) -> Tensor:
    draw = random.uniform(0, 1, *images.shape)
    return torch.where(draw < share, (draw < share / 2).float(), images)


def speckle_noise(images: Tensor, random: Random, spread: float) -> Tensor:
    return images * (1 + spread * random.normal(*images.shape))


def brightness(images: Tensor, _: Random, rise: float) -> Tensor:
    """Raise HSV's value, which scales the channels alike."""
    value = images.amax(1, keepdim=True)
    return torch.where(value > 0, images / value, 1) * (value + rise).clamp_max(1)


def contrast(images: Tensor, _: Random, factor: float) -> Tensor:
    return images.mean((2, 3), keepdim=True).lerp(images, factor)


def saturate(images: Tensor, _: Random, factor: float, rise: float) -> Tensor:
    """Change HSV's saturation, which scales each channel's distance from the largest. Grey has the hue of red."""
    if images.shape[1] == 1:
        return images
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    hue = torch.where(chroma > 0, (value - images) / chroma, colour(images, 0, 1, 1))
    return value - hue * torch.minimum(chroma * factor + value * rise, value)


def pixelate(images: Tensor, _: Random, share: float) -> Tensor:
    def shrink_and_grow(eye: Array) -> Array:
        small = Image.fromarray(eye).resize((len(eye), max(int(len(eye) * share), 1)), Image.Resampling.BOX)
        return np.array(small.resize(eye.shape, Image.Resampling.BOX))

    return along_both_axes(images, shrink_and_grow)


def jpeg_compression(images: Tensor, _: Random, quality: int) -> Tensor:
    return jpeg_round_trip((images * 255).round(), torch.full((len(images),), quality, device="cpu"), True) / 255
