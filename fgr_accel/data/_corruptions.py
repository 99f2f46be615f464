"""The corruptions of Hendrycks and Dietterich (arXiv 1903.12261), for batches of tensors."""

from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

import fgr_accel.data._corruption_effects as effects
from fgr_accel._core.files import StrPath

SETS = ("cifar", "tiny_imagenet", "imagenet")

# The published settings: a row for each of `SETS`, and in it an entry for each severity. An entry holds the arguments
# of the effect of that name, after the images and the random source.
# fmt: off
STRENGTHS: dict[str, list[list[Any]]] = {
    "gaussian_noise": [[.04, .06, .08, .09, .1], [.04, .08, .12, .15, .18], [.08, .12, .18, .26, .38]],
    "shot_noise": [[500, 250, 100, 75, 50], [250, 100, 50, 30, 15], [60, 25, 12, 5, 3]],
    "impulse_noise": [[.01, .02, .03, .05, .07], [.01, .02, .05, .08, .14], [.03, .06, .09, .17, .27]],
    "defocus_blur": [
        [(.3, .4), (.4, .5), (.5, .6), (1, .2), (1.5, .1)],
        [(.5, .6), (1, .1), (1.5, .1), (2.5, .01), (3, .1)],
        [(3, .1), (4, .5), (6, .5), (8, .5), (10, .5)],
    ],
    "glass_blur": [
        [(.05, 1, 1), (.25, 1, 1), (.4, 1, 1), (.25, 1, 2), (.4, 1, 2)],
        [(.1, 1, 1), (.5, 1, 1), (.6, 1, 2), (.7, 2, 1), (.9, 2, 2)],
        [(.7, 1, 2), (.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)],
    ],
    "motion_blur": [
        [(6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)],
        [(10, 1), (10, 1.5), (10, 2), (10, 2.5), (12, 3)],
        [(10, 3), (15, 5), (15, 8), (15, 12), (20, 15)],
    ],
    "zoom_blur": [
        [(7, .01), (12, .01), (16, .01), (21, .01), (26, .01)],
        [(7, .01), (12, .01), (16, .01), (21, .01), (26, .01)],
        [(12, .01), (16, .01), (11, .02), (13, .02), (11, .03)],
    ],
    "snow": [
        [(.1, .2, 1, .6, 8, 3, .95), (.1, .2, 1, .5, 10, 4, .9), (.15, .3, 1.75, .55, 10, 4, .9),
         (.25, .3, 2.25, .6, 12, 6, .85), (.3, .3, 1.25, .65, 14, 12, .8)],
        [(.1, .2, 1, .6, 8, 3, .8), (.1, .2, 1, .5, 10, 4, .8), (.15, .3, 1.75, .55, 10, 4, .7),
         (.25, .3, 2.25, .6, 12, 6, .65), (.3, .3, 1.25, .65, 14, 12, .6)],
        [(.1, .3, 3, .5, 10, 4, .8), (.2, .3, 2, .5, 12, 4, .7), (.55, .3, 4, .9, 12, 8, .7),
         (.55, .3, 4.5, .85, 12, 8, .65), (.55, .3, 2.5, .85, 12, 12, .55)],
    ],
    "frost": [
        [(1, .2), (1, .3), (.9, .4), (.85, .4), (.75, .45)],
        [(1, .3), (.9, .4), (.8, .45), (.75, .5), (.7, .55)],
        [(1, .4), (.8, .6), (.7, .7), (.65, .7), (.6, .75)],
    ],
    "fog": [
        [(.2, 3), (.5, 3), (.75, 2.5), (1, 2), (1.5, 1.75)],
        [(.4, 3), (.7, 3), (1, 2.5), (1.5, 2), (2, 1.75)],
        [(1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4)],
    ],
    "brightness": [[.05, .1, .15, .2, .3], [.1, .2, .3, .4, .5], [.1, .2, .3, .4, .5]],
    "contrast": [[.75, .5, .4, .3, .15], [.4, .3, .2, .1, .05], [.4, .3, .2, .1, .05]],
    # Shares of the image's side. ImageNet-C multiplied its own by 244 on images of 224 px.
    "elastic_transform": [
        [(0, 0, .08), (.05, .2, .07), (.08, .06, .06), (.1, .04, .05), (.1, .03, .03)],
        [(0, 0, .08), (.05, .3, .06), (.1, .08, .06), (.1, .03, .03), (.16, .03, .02)],
        [tuple(share * 244 / 224 for share in shares)
         for shares in [(2, .7, .1), (2, .08, .2), (.05, .01, .02), (.07, .01, .02), (.12, .01, .02)]],
    ],
    "pixelate": [[.95, .9, .85, .75, .65], [.9, .8, .7, .6, .5], [.6, .5, .4, .3, .25]],
    "jpeg_compression": [[80, 65, 58, 50, 40], [65, 58, 50, 40, 25], [25, 18, 15, 10, 7]],
    "speckle_noise": [[.06, .1, .12, .16, .2], [.15, .2, .25, .3, .35], [.15, .2, .35, .45, .6]],
    "gaussian_blur": [[.4, .6, .7, .8, 1], [.5, .75, 1, 1.25, 1.5], [1, 2, 3, 4, 6]],
    "spatter": [
        [(.62, .1, .7, .7, .5, 0), (.65, .1, .8, .7, .5, 0), (.65, .3, 1, .69, .5, 0),
         (.65, .1, .7, .69, .6, 1), (.65, .1, .5, .68, .6, 1)],
        [(.62, .1, .7, .7, .6, 0), (.65, .1, .8, .7, .6, 0), (.65, .3, 1, .69, .6, 0),
         (.65, .1, .7, .68, .6, 1), (.65, .1, .5, .67, .6, 1)],
        [(.65, .3, 4, .69, .6, 0), (.65, .3, 3, .68, .6, 0), (.65, .3, 2, .68, .5, 0),
         (.65, .3, 1, .65, 1.5, 1), (.67, .4, 1, .65, 1.5, 1)],
    ],
    "saturate": [
        [(.3, 0), (.1, 0), (1.5, 0), (2, .1), (2.5, .2)],
        [(.3, 0), (.1, 0), (2, 0), (5, .1), (30, .2)],
        [(.3, 0), (.1, 0), (2, 0), (5, .1), (20, .2)],
    ],
}
# fmt: on


EXTRA_CORRUPTIONS = ("speckle_noise", "gaussian_blur", "spatter", "saturate")
CORRUPTIONS = tuple(name for name in STRENGTHS if name not in EXTRA_CORRUPTIONS)


def corrupt(
    images: Tensor,
    name: str,
    severity: int,
    *,
    seed: int = 0,
    strengths: Literal["cifar", "tiny_imagenet", "imagenet"] | None = None,
    frost: StrPath | None = None,
) -> Tensor:
    """Make a corrupted copy of a batch of images.

    The result is generated, and close to but not the same as the official corrupted sets, so say so beside any
    metrics from it.

    These are the corruptions of Hendrycks and Dietterich (arXiv 1903.12261). Corrupt before normalising. Published
    means leave out the four `EXTRA_CORRUPTIONS`. The FGR paper's filter is itself JPEG, so `jpeg_compression` is no
    unseen shift for it.

    Against the authors' CIFAR generator, on 200 CIFAR-10 test images at severities 1, 3 and 5:

    - The eight without randomness are under one grey level apart on average. The original truncates where this rounds.
    - For the random ones, the root-mean-square change to the image is within 5%. Only `spatter` at severity 1 changes
      it 40% more, because drop edges are found differently.
    - `frost` and the other two sets of strengths were not compared. The frost photographs are not ours to ship. Where
      `glass_blur` reaches past one pixel, all pixels move at once, and not in turn as in the original.

    Args:
        images: A tensor [..., C, H, W] with 1 or 3 channels: uint8, or floats in [0, 1].
        name: One of `CORRUPTIONS` or `EXTRA_CORRUPTIONS`.
        severity: From 1 to 5.
        seed: The same seed and batch give the same draws on any device. Use another seed for each batch.
        strengths: Whose settings to use. By default those of CIFAR-10-C below 48 px, of Tiny-ImageNet-C below
            112 px, and of ImageNet-C from there on.
        frost: A folder of frost photographs at the images' scale. Without one, a texture is made.

    Returns:
        A tensor with the shape, dtype and device of `images`.

    Examples:
        >>> grey = torch.full((1, 3, 32, 32), 100, dtype=torch.uint8)
        >>> corrupt(grey, "brightness", severity=4).unique()
        tensor([151], dtype=torch.uint8)
    """
    if name not in STRENGTHS:
        raise ValueError(f"There is no corruption {name!r}. Choose one of {list(STRENGTHS)}.")
    if severity not in range(1, 6) or strengths not in (None, *SETS):
        raise ValueError(f"severity runs from 1 to 5, and strengths is one of {SETS}; got {severity!r}, {strengths!r}.")
    if not isinstance(images, Tensor) or images.ndim < 3 or images.shape[-3] not in (1, 3):
        raise ValueError("corrupt takes a tensor shaped [..., C, H, W] with 1 or 3 channels.")
    if not images.numel():
        return images.clone()
    as_bytes = images.dtype == torch.uint8
    if not as_bytes and not (images.is_floating_point() and images.min() >= -0.01 and images.max() <= 1.01):
        raise ValueError("corrupt takes uint8 images or floats in [0, 1]. Corrupt them before normalising.")

    side = min(images.shape[-2:])
    settings: Any = STRENGTHS[name][(side >= 48) + (side >= 112) if strengths is None else SETS.index(strengths)]
    arguments = settings[int(severity) - 1]
    arguments = arguments if isinstance(arguments, tuple) else (arguments,)
    if name == "frost":
        arguments += (None if frost is None else Path(frost),)
    batch = images.detach().reshape(-1, *images.shape[-3:]).float()
    with torch.autocast(images.device.type, enabled=False):
        batch = batch / 255 if as_bytes else batch.clamp(0, 1)
        batch = getattr(effects, name)(batch, effects.Random(seed, images.device), *arguments).clamp(0, 1)
    if batch.shape[1] != images.shape[-3]:  # weather has colour
        batch = effects.luma(batch)
    return ((batch * 255).round() if as_bytes else batch).to(images.dtype).reshape(images.shape)
