"""A JPEG round trip on tensors, without the lossless entropy coding.

The tables are those of ITU-T T.81, Annex K. Padding and rounding follow libjpeg, stage by stage, because one
grey level before quantisation can move a coefficient by a whole step.
"""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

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


@cache
def quantisation_tables() -> Tensor:
    """Step sizes [100, 2, 64], by quality − 1, then luma or chroma."""
    scale = torch.tensor([5000 // q if q < 50 else 200 - 2 * q for q in range(1, 101)], device="cpu")
    base = torch.tensor([_LUMA, _CHROMA], device="cpu")
    return ((base * scale[:, None, None] + 50) // 100).clamp(1, 255).float()


@cache
def _basis(device: torch.device) -> Tensor:
    """The orthonormal 2-D DCT of a flattened 8×8 block, as one 64×64 matrix."""
    index = torch.arange(8, dtype=torch.float64, device="cpu")
    line = torch.cos((2 * index + 1) * index[:, None] * math.pi / 16) / 2
    line[0] = math.sqrt(1 / 8)
    return torch.kron(line, line).float().to(device)


def _pad(planes: Tensor, rows: int, columns: int) -> Tensor:
    height, width = planes.shape[-2:]
    padding = (0, -width % columns, 0, -height % rows)
    return F.pad(planes, padding, mode="replicate") if any(padding) else planes


def _quantise(planes: Tensor, steps: Tensor) -> Tensor:
    """Planes [N, C, H, W] after DCT, rounding to multiples of `steps` [N, 64], and the inverse DCT."""
    count, channels, height, width = planes.shape
    planes = _pad(planes, 8, 8)
    down, across = planes.shape[2] // 8, planes.shape[3] // 8
    blocks = planes.reshape(count, channels * down, 8, across, 8).transpose(2, 3).reshape(count, -1, 64)
    basis, steps = _basis(planes.device), steps[:, None]
    # libjpeg holds coefficients in eighths. Doing the same settles ties, which flat blocks hit exactly.
    eighths = ((blocks - 128) @ (8 * basis.T)).round_()
    levels = eighths.abs().add_(4 * steps + 0.5).div_(8 * steps).floor_().copysign_(eighths)
    blocks = _to_bytes((levels.mul_(steps) @ basis).add_(128))
    planes = blocks.view(count, channels * down, across, 8, 8).transpose(2, 3).reshape(planes.shape)
    return planes[..., :height, :width]


def _to_bytes(values: Tensor) -> Tensor:
    # Halves round up; the extra thousandth keeps float32 error from deciding them.
    return values.add_(0.501).floor_().clamp_(0, 255)


def _halve(chroma: Tensor) -> Tensor:
    means = F.avg_pool2d(_pad(chroma, 2, 16), 2)
    means[..., 0::2] += 1 / 4  # the rounding bias alternates between columns
    means[..., 1::2] += 2 / 4
    return means.floor_()


def _double(chroma: Tensor, height: int, width: int) -> Tensor:
    chroma = chroma[..., : (width + 1) // 2]
    mode = "bilinear" if width > 4 else "nearest"  # libjpeg does not interpolate planes this narrow
    full = F.interpolate(chroma, scale_factor=2, mode=mode)
    full[..., 0::2] += 8 / 16
    full[..., 1::2] += 7 / 16
    return full.floor_()[..., :height, :width]


def jpeg_round_trip(pixels: Tensor, quality: Tensor, subsample: bool) -> Tensor:
    """Compress and decompress float32 `pixels` [N, 1 or 3, H, W] that hold whole numbers from 0 to 255.

    `quality` is a CPU tensor with one integer per image; `subsample` chooses 4:2:0 over 4:4:4.
    """
    steps = quantisation_tables()[quality - 1].to(pixels.device, non_blocking=True)
    if pixels.shape[1] == 1:
        return _quantise(pixels, steps[:, 0])

    red, green, blue = pixels.split(1, dim=1)
    luma = (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)
    chroma = torch.cat([(blue - luma).div_(1.772), (red - luma).div_(1.402)], dim=1)
    chroma = chroma.add_(128.4999).floor_()  # unlike luma, halves round down, which keeps 255.5 in range
    luma = _quantise(_to_bytes(luma), steps[:, 0])
    if subsample:
        chroma = _double(_quantise(_halve(chroma), steps[:, 1]), *pixels.shape[-2:])
    else:
        chroma = _quantise(chroma, steps[:, 1])

    cb, cr = (chroma - 128).split(1, dim=1)
    green = luma.add(cb, alpha=-0.344136).add_(cr, alpha=-0.714136)
    return _to_bytes(torch.cat([luma.add(cr, alpha=1.402), green, luma.add(cb, alpha=1.772)], dim=1))
