"""Snow, frost, fog and spatter."""

from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from fgr_accel.data._corruptions._tools import Random, colour, convolve, gaussian, luma, smear, zoom
from fgr_accel.data._image_files import image_files
from fgr_accel.data._rgb import to_rgb


def snow(
    images: Tensor,
    random: Random,
    mean: float,
    spread: float,
    size: float,
    threshold: float,
    radius: int,
    sigma: float,
    kept: float,
) -> Tensor:
    """Streaks from the peaks of enlarged noise, over a whitened image."""
    flakes = zoom(mean + spread * random.normal(*images[:, :1].shape), size)
    flakes = smear(flakes.clamp_max(1) * (flakes >= threshold), radius, sigma, random.uniform(-135, -45, len(images)))
    return torch.maximum(images, 1.5 * luma(images) + 0.5).lerp(images, kept) + flakes + flakes.flip(2, 3)


def fog(images: Tensor, random: Random, thickness: float, decay: float) -> Tensor:
    peak = images.amax((1, 2, 3), keepdim=True)
    return (images + thickness * _clouds(images, random, decay)) * peak / (peak + thickness)


def _clouds(like: Tensor, random: Random, decay: float) -> Tensor:
    """Diamond-square fractals in [0, 1] that wrap around; each halving of the grid has 1/decay² of the roughness."""
    count, _, height, width = like.shape
    grid, roughness = like.new_zeros(count, 1, 1, 1), 1.0
    while grid.shape[2] < max(height, width, 2):
        noise = roughness * random.uniform(-1, 1, 3, *grid.shape)
        sideways, downward = grid + grid.roll(-1, 3), grid + grid.roll(-1, 2)
        centre = (sideways + sideways.roll(-1, 2)) / 4 + noise[0]
        right = (sideways + centre + centre.roll(1, 2)) / 4 + noise[1]
        below = (downward + centre + centre.roll(1, 3)) / 4 + noise[2]
        grid, roughness = F.pixel_shuffle(torch.cat([grid, right, below, centre], 1), 2), roughness / decay**2
    grid = grid - grid.amin((2, 3), keepdim=True)
    return (grid / grid.amax((2, 3), keepdim=True))[..., :height, :width]


def frost(images: Tensor, random: Random, kept: float, thickness: float, folder: Path | None) -> Tensor:
    return kept * images + thickness * (_ice(images, random) if folder is None else _crops(images, random, folder))


def _ice(like: Tensor, random: Random) -> Tensor:
    """Pale blue clouds under needles in three directions."""
    layer = 0.42 + 0.3 * _clouds(like, random, 1.3)
    for _ in range(3):
        seeds = (random.uniform(0, 1, *layer.shape) < 0.03).float()
        layer = layer + smear(seeds, 6, 4, random.uniform(0, 360, len(like)))
    return layer.clamp_max(1) * colour(like, 0.85, 0.95, 1)


def _crops(like: Tensor, random: Random, folder: Path) -> Tensor:
    photos, (height, width), crops = _photos(tuple(image_files(folder))), like.shape[2:], []
    if not photos:
        raise ValueError(f"There is no image in the frost folder {folder}.")
    for which, down, across in random.uniform(0, 1, len(like), 3).tolist():
        photo = photos[int(which * len(photos))]
        spare = len(photo) - height, photo.shape[1] - width
        if min(spare) < 0:
            photo = np.pad(photo, [(0, max(-room, 0)) for room in (*spare, 0)], "reflect")
        top, left = int(down * max(spare[0], 0)), int(across * max(spare[1], 0))
        crops.append(photo[top : top + height, left : left + width])
    return torch.from_numpy(np.stack(crops)).to(like).permute(0, 3, 1, 2) / 255


@lru_cache(1)
def _photos(files: tuple[Path, ...]) -> list[np.ndarray]:
    return [np.asarray(to_rgb(Image.open(file))) for file in files]


def spatter(
    images: Tensor, random: Random, mean: float, spread: float, size: float, threshold: float, amount: float, mud: int
) -> Tensor:
    """Drops where smoothed noise is high: brown and opaque for mud, or pale and shaded by their depth for water."""
    liquid = gaussian(mean + spread * random.normal(*images[:, :1].shape), size)
    drops = (liquid > threshold).float()
    if mud:
        cover = gaussian(drops, amount)
        return images + cover * (cover >= 0.8) * (colour(images, 63, 42, 20) / 255 - images)
    box, emboss = torch.ones(3, 3) / 9, torch.tensor([[-2, -1, 0], [-1, 1, 1], [0, 1, 2]])
    depth = _equalise(convolve(_distance_to_rim(drops), box).floor())
    shine = liquid * drops * convolve(convolve(depth, emboss).clamp(0, 1), box)
    shine = shine / shine.amax((2, 3), keepdim=True).clamp_min(1e-12)
    return images + amount * shine * colour(images, 175, 238, 238) / 255


def _distance_to_rim(drops: Tensor) -> Tensor:
    """In king's moves, up to 20, from the nearest pixel at which the mask changes."""
    padded = F.pad(drops, (0, 1, 0, 1), mode="replicate")
    reached = ((padded[..., 1:, :-1] != drops) | (padded[..., :-1, 1:] != drops)).float()
    distance = torch.zeros_like(drops)
    for _ in range(20):
        distance += 1 - reached
        reached = F.max_pool2d(reached, 3, 1, 1)
    return distance


def _equalise(values: Tensor) -> Tensor:
    """Each value's rank in its image, from 0 to 1."""
    flat = values.flatten(1)
    ranks = torch.searchsorted(flat.sort().values, flat, right=True)
    ranks = ranks - ranks.amin(1, keepdim=True)
    return (ranks / ranks.amax(1, keepdim=True).clamp_min(1)).view(values.shape)
