"""Blurs and warps."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fgr_accel.data._corruptions._tools import Random, convolve, displace, gaussian, smear, zoom


def gaussian_blur(images: Tensor, _: Random, sigma: float) -> Tensor:
    return gaussian(images, sigma)


def defocus_blur(images: Tensor, _: Random, radius: float, softness: float) -> Tensor:
    """A disc with a softened rim."""
    offsets = torch.arange(-int(radius) - 1, int(radius) + 2)
    disc = (offsets[:, None] ** 2 + offsets**2 <= radius**2).float()
    kernel = gaussian(disc, softness, "constant", truncate=1 / softness)
    return convolve(images, kernel / kernel.sum())


def glass_blur(images: Tensor, random: Random, sigma: float, reach: int, rounds: int) -> Tensor:
    """Between two blurs, every pixel but the border's is replaced by a random neighbour."""
    count, _, height, width = images.shape
    inside = torch.zeros(height, width, dtype=torch.bool, device=images.device)
    inside[reach + 1 : height - reach + 1, reach + 1 : width - reach + 1] = True
    images = gaussian(images, sigma)
    for _ in range(rounds):
        images = displace(images, *(random.integers(-reach, reach, 2, count, height, width) * inside))
    return gaussian(images, sigma)


def motion_blur(images: Tensor, random: Random, radius: int, sigma: float) -> Tensor:
    return smear(images, radius, sigma, random.uniform(-45, 45, len(images)))


def zoom_blur(images: Tensor, _: Random, count: int, step: float) -> Tensor:
    return sum((zoom(images, 1 + index * step) for index in range(count)), images) / (count + 1)


def elastic_transform(images: Tensor, random: Random, size: float, smoothness: float, jitter: float) -> Tensor:
    """An affine map that moves three points by up to `jitter`, then a smooth random displacement."""
    count, _, height, width = images.shape
    side = min(height, width)
    axes = (torch.arange(length, device=images.device) for length in (width, height))
    grid = torch.stack(torch.meshgrid(*axes, indexing="xy"), -1).float()

    def sample(source: Tensor, places: Tensor) -> Tensor:
        scale = 2 / places.new_tensor([width - 1, height - 1]).clamp_min(1)
        return F.grid_sample(source, places * scale - 1, padding_mode="reflection", align_corners=True)

    corners = grid[height // 2, width // 2] + max(side // 3, 1) * grid.new_tensor([[1, 1], [1, -1], [-1, -1]])
    moved = corners + side * random.uniform(-jitter, jitter, count, 3, 2)
    inverse = torch.linalg.pinv(F.pad(moved, (0, 1), value=1).cpu()).to(corners) @ corners  # pinv needs float64
    images = sample(images, F.pad(grid, (0, 1), value=1) @ inverse[:, None])
    field = gaussian(random.uniform(-1, 1, count, 2, height, width), side * smoothness, "reflect", truncate=3)
    return sample(images, grid + side * size * field.permute(0, 2, 3, 1))
