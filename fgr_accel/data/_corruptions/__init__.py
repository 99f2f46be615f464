"""The corruptions of Hendrycks and Dietterich (arXiv 1903.12261), for batches of tensors."""

from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from fgr_accel._core.files import StrPath
from fgr_accel.data._corruptions import _blur, _pixels, _weather
from fgr_accel.data._corruptions._strengths import SETS, STRENGTHS
from fgr_accel.data._corruptions._tools import Random, luma

EXTRA_CORRUPTIONS = ("speckle_noise", "gaussian_blur", "spatter", "saturate")
CORRUPTIONS = tuple(name for name in STRENGTHS if name not in EXTRA_CORRUPTIONS)
_FUNCTIONS: dict[str, Any] = vars(_blur) | vars(_pixels) | vars(_weather)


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
        batch = _FUNCTIONS[name](batch, Random(seed, images.device), *arguments).clamp(0, 1)
    if batch.shape[1] != images.shape[-3]:  # weather has colour
        batch = luma(batch)
    return ((batch * 255).round() if as_bytes else batch).to(images.dtype).reshape(images.shape)
