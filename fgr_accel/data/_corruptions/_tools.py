"""Random draws and filters that the corruptions share. Images are float32 [N, C, H, W]."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fgr_accel._core.arrays import Array


class Random:
    """Draws on the CPU, so that every device gets the same numbers."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.generator, self.device = torch.Generator().manual_seed(seed), device

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device="cpu").to(self.device)

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return (low + (high - low) * torch.rand(shape, generator=self.generator, device="cpu")).to(self.device)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator, device="cpu").to(self.device)


def luma(images: Tensor) -> Tensor:
    return images if images.shape[1] == 1 else (images * colour(images, 0.299, 0.587, 0.114)).sum(1, keepdim=True)


def colour(like: Tensor, *rgb: float) -> Tensor:
    return like.new_tensor(rgb)[:, None, None]


def along_both_axes(images: Tensor, operation: Callable[[Array], Array]) -> Tensor:
    """Apply a linear `operation` on an array's columns down and across the images, as two matrix products."""
    down, across = (images.new_tensor(operation(np.eye(size, dtype=np.float32))) for size in images.shape[-2:])
    return down @ images @ across.T


def gaussian(images: Tensor, sigma: float, mode: str = "nearest", truncate: float = 4) -> Tensor:
    from scipy.ndimage import gaussian_filter

    return along_both_axes(images, lambda eye: gaussian_filter(eye, (sigma, 0), mode=mode, truncate=truncate))


def convolve(images: Tensor, kernel: Tensor) -> Tensor:
    """Correlate each channel with a square kernel, mirroring the image at its edges."""
    rows, columns = (np.pad(np.arange(size), len(kernel) // 2, "reflect") for size in images.shape[-2:])
    channels = images.shape[1]
    return F.conv2d(images[:, :, rows][..., columns], kernel.to(images).expand(channels, 1, -1, -1), groups=channels)


def displace(images: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """Each pixel from the place whole steps `down` and `across` away, which broadcast to [N, H, W]."""
    count, channels, height, width = images.shape
    rows = (torch.arange(height, device=images.device)[:, None] + down).clamp(0, height - 1)
    columns = (torch.arange(width, device=images.device) + across).clamp(0, width - 1)
    index = (rows * width + columns).reshape(count, 1, -1).expand(-1, channels, -1)
    return images.flatten(2).gather(2, index).view(images.shape)


def smear(images: Tensor, radius: int, sigma: float, degrees: Tensor) -> Tensor:
    """A one-sided Gaussian trail in each image's own direction, as ImageMagick's motion blur makes it."""
    angle = degrees.deg2rad()[:, None, None]
    weights = [math.exp(-0.5 * (step / sigma) ** 2) for step in range(min(2 * radius, math.ceil(4 * sigma)) + 1)]
    result = torch.zeros_like(images)
    for step, weight in enumerate(weights):
        offsets = ((step * part).round().long() for part in (angle.sin(), angle.cos()))
        result.add_(displace(images, *offsets), alpha=weight / sum(weights))
    return result


def zoom(images: Tensor, factor: float) -> Tensor:
    """Enlarge about the centre, keeping the size."""
    size = images.shape[-2:]
    middle = _centre(images, *(math.ceil(side / factor) for side in size))
    grown = [max(round(side * factor), whole) for side, whole in zip(middle.shape[-2:], size, strict=True)]
    return _centre(F.interpolate(middle, grown, mode="bilinear", align_corners=True), *size)


def _centre(images: Tensor, height: int, width: int) -> Tensor:
    top, left = (images.shape[2] - height) // 2, (images.shape[3] - width) // 2
    return images[..., top : top + height, left : left + width]
