"""The discrete cosine transform, and a JPEG round trip on tensors without the lossless entropy coding.

The tables are those of ITU-T T.81, Annex K. Padding and rounding follow libjpeg, stage by stage, because one
grey level before quantisation can move a coefficient by a whole step.
"""

import math
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fgr_accel._core.devices import send, to_device

# fmt: off
_LUMA = (
    16, 11, 10, 16,  24,  40,  51,  61,
    12, 12, 14, 19,  26,  58,  60,  55,
    14, 13, 16, 24,  40,  57,  69,  56,
    14, 17, 22, 29,  51,  87,  80,  62,
    18, 22, 37, 56,  68, 109, 103,  77,
    24, 35, 55, 64,  81, 104, 113,  92,
    49, 64, 78, 87, 103, 121, 120, 101,
    72, 92, 95, 98, 112, 100, 103,  99,
)
_CHROMA = (
    17, 18, 24, 47, 99, 99, 99, 99,
    18, 21, 26, 66, 99, 99, 99, 99,
    24, 26, 56, 99, 99, 99, 99, 99,
    47, 66, 99, 99, 99, 99, 99, 99,
) + (99,) * 32
# fmt: on

# Halves of luma round up. Those of chroma round down, which keeps 255.5 in range. The thousandths keep float32 error
# from deciding them.
_LUMA_ROW = np.array([0.299, 0.587, 0.114])
_TO_YCC = np.stack([_LUMA_ROW, ([0, 0, 1] - _LUMA_ROW) / 1.772, ([1, 0, 0] - _LUMA_ROW) / 1.402])
_TO_YCC_OFFSETS = np.array([0.501, 128.4999, 128.4999])
_TO_RGB = np.array([[1, 0, 1.402], [1, -0.344136, -0.714136], [1, 1.772, 0]])
_TO_RGB_OFFSETS = 0.501 - 128 * _TO_RGB[:, 1:].sum(1)


@cache
def quantisation_tables() -> np.ndarray:
    """Step sizes [100, 2, 64], by quality − 1, then luma or chroma."""
    scale = np.array([5000 // q if q < 50 else 200 - 2 * q for q in range(1, 101)])
    return ((np.array([_LUMA, _CHROMA]) * scale[:, None, None] + 50) // 100).clip(1, 255)


def dct_matrix(size: int, device: torch.device) -> Tensor:
    """The orthonormal DCT [size, size], with one frequency in each row."""
    index = torch.arange(size, device=device)
    # The angle is reduced in integers, where it is exact.
    angle = (2 * index + 1) * index[:, None] % (4 * size) * (math.pi / (2 * size))
    return angle.cos() * torch.where(index[:, None] == 0, math.sqrt(1 / size), math.sqrt(2 / size))


def dct_matrices(images: Tensor, block: int | None = None) -> list[Tensor]:
    """The DCT down and across `images` [N, C, H, W], as a whole or in blocks. The two matrices are cached."""
    return [_block_dct(side, block or side, images.device) for side in images.shape[2:]]


@lru_cache(32)
def _block_dct(side: int, block: int, device: torch.device) -> Tensor:
    """The orthonormal DCT [side, side] of each run of `block` pixels. The last run may be shorter."""
    runs = [dct_matrix(min(block, side - start), torch.device("cpu")) for start in range(0, side, block)]
    return to_device(torch.block_diag(*runs), device, torch.float32)


def frequencies(height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The vertical and horizontal frequency of each DCT coefficient, where 1 is the highest possible."""
    down, across = (torch.arange(size, device=device) / size for size in (height, width))
    return down[:, None], across[None]


def jpeg_round_trip(pixels: Tensor, quality: np.ndarray | Tensor, subsample: bool) -> Tensor:
    """Compress and decompress float32 `pixels` [N, 1 or 3, H, W] that hold whole numbers from 0 to 255.

    `quality` is on the CPU, with one integer per image; `subsample` chooses 4:2:0 over 4:4:4.
    """
    channels, height, width = pixels.shape[1:]
    constants = _constants(pixels.device)
    tables = quantisation_tables()[np.asarray(quality) - 1]
    if channels == 1:
        return _quantise([pixels], tables[:, :1])[0]

    planes = _mix_channels(pixels, *constants.to_ycc).floor_()
    luma, chroma = planes.split([1, 2], dim=1)
    if subsample:
        luma, chroma = _quantise([luma, _halve(chroma)], tables)
        chroma = _double(chroma, height, width)
    else:
        luma, chroma = _quantise([luma, chroma], tables)
    return _mix_channels(torch.cat([luma, chroma], dim=1), *constants.to_rgb).floor_().clamp_(0, 255)


class _Constants(NamedTuple):
    """Each pair is a matrix and the offset that is added to its product."""

    to_ycc: tuple[Tensor, Tensor]
    to_rgb: tuple[Tensor, Tensor]
    to_eighths: tuple[Tensor, Tensor]  # from a flattened block to eight times its DCT coefficients
    to_pixels: tuple[Tensor, Tensor]
    zero: Tensor


@cache
def _constants(device: torch.device) -> _Constants:
    index = np.arange(8)
    line = np.cos((2 * index + 1) * index[:, None] * np.pi / 16) / 2
    line[0] = np.sqrt(1 / 8)
    basis = np.kron(line, line)  # the orthonormal 2-D DCT of a flattened 8×8 block
    pairs = (
        (_TO_YCC[..., None, None], _TO_YCC_OFFSETS.reshape(3, 1, 1, 1) / 3),
        (_TO_RGB[..., None, None], _TO_RGB_OFFSETS.reshape(3, 1, 1, 1) / 3),
        (8 * basis.T, -128 * 8 * basis.sum(1)),
        (basis, np.full(64, 128.501)),
    )
    to_ycc, to_rgb, to_eighths, to_pixels = ((send(matrix, device), send(offset, device)) for matrix, offset in pairs)
    return _Constants(to_ycc, to_rgb, to_eighths, to_pixels, torch.zeros((), dtype=torch.float32, device=device))


def _mix_channels(planes: Tensor, matrix: Tensor, offset: Tensor) -> Tensor:
    """Not a matrix product, which TF32 would round too coarsely. Each term takes a third of the offset."""
    return torch.addcmul(offset, matrix, planes[:, None]).sum(2)


def _quantise(groups: list[Tensor], tables: np.ndarray) -> list[Tensor]:
    """Each group of planes [N, C, H, W] after the DCT, rounding to multiples of its table [N, 64], and the inverse.

    The blocks of all groups go through each step together.
    """
    count, device = len(groups[0]), groups[0].device
    constants = _constants(device)
    blocks = [_pad(planes, 8, 8).unfold(2, 8, 8).unfold(3, 8, 8) for planes in groups]  # [N, C, down, across, 8, 8]
    sizes = [group.shape[1:4].numel() for group in blocks]
    flat = torch.cat([group.reshape(count, -1, 64) for group in blocks], dim=1)
    on_device = send(tables, device).split(1, dim=1)
    steps = torch.cat([table.expand(-1, size, -1) for table, size in zip(on_device, sizes, strict=True)], dim=1)
    steps = steps.view(-1, 64)

    # libjpeg holds coefficients in eighths. Doing the same settles ties, which flat blocks hit exactly.
    eighths = torch.addmm(constants.to_eighths[1], flat.view(-1, 64), constants.to_eighths[0]).round_()
    # Halves round away from zero. The factor is too near 1 to move any other quotient past a half.
    levels = torch.addcdiv(constants.zero, eighths, steps, value=(1 + 2e-5) / 8).round_()
    flat = torch.addmm(constants.to_pixels[1], levels.mul_(steps), constants.to_pixels[0]).floor_().clamp_(0, 255)

    results = []
    for part, group, planes in zip(flat.view(count, -1, 64).split(sizes, dim=1), blocks, groups, strict=True):
        padded = part.view(group.shape).transpose(3, 4).flatten(4, 5).flatten(2, 3)
        results.append(padded[..., : planes.shape[2], : planes.shape[3]])
    return results


def _pad(planes: Tensor, rows: int, columns: int) -> Tensor:
    height, width = planes.shape[-2:]
    padding = (0, -width % columns, 0, -height % rows)
    return F.pad(planes, padding, mode="replicate") if any(padding) else planes


def _halve(chroma: Tensor) -> Tensor:
    means = F.avg_pool2d(_pad(chroma, 2, 16), 2)
    return means.add_(_alternating(1 / 4, 2 / 4, means.shape[-1], means.device)).floor_()


def _double(chroma: Tensor, height: int, width: int) -> Tensor:
    chroma = chroma[..., : (width + 1) // 2]
    mode = "bilinear" if width > 4 else "nearest"  # libjpeg does not interpolate planes this narrow
    full = F.interpolate(chroma, scale_factor=2, mode=mode)
    return full.add_(_alternating(8 / 16, 7 / 16, full.shape[-1], full.device)).floor_()[..., :height, :width]


@lru_cache(32)
def _alternating(even: float, odd: float, width: int, device: torch.device) -> Tensor:
    """libjpeg's rounding bias, which alternates between columns."""
    return send(np.resize([even, odd], width), device)
