"""The kinds of `RandomPerturbation`. Each takes float32 images [N, C, H, W] in [0, 1] and its rows' random numbers.

Settings are worked out in NumPy and sent to the device together, so a kind launches about ten kernels and never
synchronises. Lengths are given for a side of 32 pixels, and grow with the image.
"""

import math
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fgr_accel._core.devices import send, to_device

Array = np.typing.NDArray[Any]

NUMBERS_PER_KIND = 8
_WAVES = 16  # along each side of a smooth field
_STARTS = 1 << 20  # places in the table of normal numbers at which a row's noise may begin


class Draws:
    """Hands out the uniform numbers [N, NUMBERS_PER_KIND] of some rows, a column at a time."""

    def __init__(self, numbers: Array) -> None:
        self._columns = iter(numbers.T)

    def uniform(self, low: float, high: float) -> Array:
        return low + (high - low) * next(self._columns)

    def log_uniform(self, low: float, high: float) -> Array:
        return np.exp(self.uniform(math.log(low), math.log(high)))

    def starts(self) -> Array:
        return self.uniform(0, _STARTS).astype(np.int64)

    def normal(self, *shape: int) -> Array:
        """A few normal numbers [N, *shape] for each row."""
        count = math.prod(shape)
        return _normal_table(count)[self.starts()[:, None] + np.arange(count)].reshape(-1, *shape)


def warp(images: Tensor, draws: Draws) -> Tensor:
    """Move the pixels along a smooth random field."""
    waves = draws.uniform(2, 12)
    reach = draws.uniform(0.05, 0.22) / waves
    moves = _smooth_field(images, draws, 2, waves, reach) + _pixel_centres(*images.shape[2:], images.device)
    return F.grid_sample(images, moves.permute(0, 2, 3, 1), padding_mode="reflection", align_corners=False)


def patches(images: Tensor, draws: Draws) -> Tensor:
    """Cover parts of the image with translucent paint, in spots or in a wide haze."""
    hardness = draws.log_uniform(1, 8)
    field = _smooth_field(images, draws, 1, draws.log_uniform(2, 24), hardness)
    threshold, opacity = _per_row(images, draws.uniform(0, 1.6) * hardness, draws.uniform(0.3, 0.9))
    paint = draws.uniform(0, 1)[:, None] + 0.1 * draws.normal(images.shape[1])
    return images.lerp(send(paint, images.device)[..., None, None], field.sub_(threshold).sigmoid_().mul_(opacity))


def low_pass(images: Tensor, draws: Draws) -> Tensor:
    """Weaken the high frequencies, with a random cut-off, steepness and aspect ratio."""
    cutoff, stretch = draws.log_uniform(0.25 / _growth(images) ** 0.7, 0.8), draws.log_uniform(0.6, 1 / 0.6)
    tall, wide, steepness = _per_row(images, (cutoff * stretch) ** -2, (cutoff / stretch) ** -2, draws.uniform(1, 3))
    down, across = _squared_frequencies(*images.shape[2:], images.device)
    damping = (down * tall).addcmul(across, wide).pow_(steepness).add_(1)
    rows, columns = _dct_matrices(images)
    return rows.T @ (rows @ images @ columns.T).div_(damping) @ columns


def colour(images: Tensor, draws: Draws) -> Tensor:
    """Change the saturation, and give each channel its own gamma."""
    (saturation,) = _per_row(images, draws.uniform(0, 1.8) ** 2)
    gamma = np.exp(draws.uniform(-0.7, 0.7)[:, None] + 0.15 * draws.normal(images.shape[1]))
    saturated = images.mean(1, keepdim=True).lerp(images, saturation).clamp_(0, 1)
    return saturated.pow_(send(gamma, images.device)[..., None, None])


def gain(images: Tensor, draws: Draws) -> Tensor:
    """Scale the values about the image's mean grey level, and move that level."""
    factor, offset = _per_row(images, draws.log_uniform(0.2, 1.8), draws.uniform(-0.2, 0.2))
    return images.mean((1, 2, 3), keepdim=True).lerp(images, factor).add_(offset)


def noise(images: Tensor, draws: Draws) -> Tensor:
    """Add grey or coloured noise with a random spectrum, from fine grain to blotches."""
    channels, height, width = images.shape[1:]
    # A grey row reads the same numbers for each of its channels.
    stride = np.where(draws.uniform(0, 1) < 0.3, 0, height * width)
    starts = torch.from_numpy(draws.starts()[:, None] + stride[:, None] * np.arange(channels))
    table, positions = _noise_source(channels, height, width, images.device)
    white = table[to_device(starts, images.device)[..., None, None] + positions]
    level = draws.uniform(0.01, 0.13) * _growth(images) ** 0.4
    exponent, size = _per_row(images, draws.uniform(-0.35, 0.35), level * math.sqrt(height * width))
    down, across = _squared_frequencies(height, width, images.device)
    spectrum = (down + across).add_(min(height, width) ** -2).pow(exponent)
    spectrum.mul_(size / torch.linalg.vector_norm(spectrum, dim=(2, 3), keepdim=True))
    rows, columns = _dct_matrices(images)
    return (rows.T @ white.mul_(spectrum) @ columns).add_(images)


def blocks(images: Tensor, draws: Draws) -> Tensor:
    """Round the DCT coefficients of 8×8 blocks to one random step, which leaves ringing and block edges."""
    (step,) = _per_row(images, draws.log_uniform(0.06, 0.35) * _growth(images) ** 0.3)
    rows, columns = _dct_matrices(images, block=8)
    return rows.T @ (rows @ images @ columns.T).div_(step).round_().mul_(step) @ columns


def posterise(images: Tensor, draws: Draws) -> Tensor:
    """Keep only a few levels in each channel."""
    (steps,) = _per_row(images, np.floor(draws.log_uniform(4, 16)))
    return (images * steps).round_().div_(steps)


KINDS: dict[str, Callable[[Tensor, Draws], Tensor]] = {
    kind.__name__: kind for kind in (warp, patches, low_pass, colour, gain, noise, blocks, posterise)
}


def _growth(images: Tensor) -> float:
    """The images' shorter side, as a multiple of 32 pixels."""
    return min(images.shape[2:]) / 32


def _per_row(images: Tensor, *settings: Array) -> tuple[Tensor, ...]:
    """Each setting [N] as a tensor [N, 1, 1, 1] on the images' device, in one copy."""
    return send(np.stack(settings), images.device)[..., None, None, None].unbind()


def _smooth_field(images: Tensor, draws: Draws, channels: int, waves: Array, deviation: Array) -> Tensor:
    """Random fields [N, channels, H, W] with about `waves` half-waves along a side."""
    index = np.arange(_WAVES)
    envelope = np.exp(-(index[:, None] ** 2 + index**2) / waves[:, None, None] ** 2)
    envelope[:, 0, 0] = 0
    envelope *= (2 * deviation / np.linalg.norm(envelope, axis=(1, 2)))[:, None, None]
    weights = send(draws.normal(channels, _WAVES, _WAVES) * envelope[:, None], images.device)
    rows, columns = (_cosines(side, images.device) for side in images.shape[2:])
    return rows.T @ weights @ columns


def _dct_matrices(images: Tensor, block: int | None = None) -> list[Tensor]:
    return [_block_dct(side, block or side, images.device) for side in images.shape[2:]]


def _cosine_table(waves: int, side: int) -> Array:
    return np.cos(np.pi * np.arange(waves)[:, None] * (np.arange(side) + 0.5) / side)


@lru_cache(32)
def _cosines(side: int, device: torch.device) -> Tensor:
    return send(_cosine_table(_WAVES, side), device)


@lru_cache(32)
def _block_dct(side: int, block: int, device: torch.device) -> Tensor:
    """The orthonormal DCT [side, side] of each run of `block` pixels. The last run may be shorter."""
    matrix = np.zeros((side, side))
    for start in range(0, side, block):
        size = min(block, side - start)
        table = _cosine_table(size, size)
        matrix[start : start + size, start : start + size] = table / np.linalg.norm(table, axis=1, keepdims=True)
    return send(matrix, device)


@lru_cache(16)
def _squared_frequencies(height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Of the DCT's coefficients, [H, 1] and [W], where 1 is the highest frequency."""
    down, across = (send((np.arange(side) / side) ** 2, device) for side in (height, width))
    return down[:, None], across


@lru_cache(16)
def _pixel_centres(height: int, width: int, device: torch.device) -> Tensor:
    """The grid [2, H, W] with which `grid_sample` changes nothing."""
    return send(np.stack(np.meshgrid(*((2 * np.arange(n) + 1) / n - 1 for n in (width, height)))), device)


@cache
def _normal_numbers(length: int) -> Array:
    return np.random.default_rng(0).standard_normal(length, dtype=np.float32)


def _normal_table(count: int) -> Array:
    """Fixed normal numbers, enough to read `count` of them from any start. A longer table begins with a shorter one.

    Reading a random stretch of it needs no generator on the device, and gives the same noise on every device.
    """
    return _normal_numbers(1 << (_STARTS + count).bit_length())


@lru_cache(4)
def _noise_source(channels: int, height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The table of normal numbers on the device, and each pixel's position [H, W] in a stretch of it."""
    table = to_device(torch.from_numpy(_normal_table(channels * height * width)), device)
    return table, torch.arange(height * width, device=device).view(height, width)
