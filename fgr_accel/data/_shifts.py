"""Three synthetic shifts, at the strengths of Hendrycks and Dietterich's corruptions (arXiv 1903.12261)."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

# By severity from 1 to 5: as for CIFAR-10-C, and as for ImageNet-C.
_STRENGTHS = {
    "gaussian_noise": ((0.04, 0.06, 0.08, 0.09, 0.10), (0.08, 0.12, 0.18, 0.26, 0.38)),
    "gaussian_blur": ((0.4, 0.6, 0.7, 0.8, 1.0), (1, 2, 3, 4, 6)),
    "contrast": ((0.75, 0.5, 0.4, 0.3, 0.15), (0.4, 0.3, 0.2, 0.1, 0.05)),
}
SHIFTS = tuple(_STRENGTHS)


def shift(pixels: Tensor, name: str, severity: int, generator: torch.Generator) -> Tensor:
    """A shifted copy of the uint8 batch [N, C, H, W]. Images up to 64 px get CIFAR's strengths."""
    strength = _STRENGTHS[name][min(pixels.shape[-2:]) > 64][severity - 1]
    images = pixels / 255
    if name == "gaussian_noise":
        images += strength * torch.randn(images.shape, generator=generator).to(images.device)
    elif name == "gaussian_blur":
        images = _blur(images, strength)
    else:
        images = images.mean((2, 3), keepdim=True).lerp(images, strength)
    return images.mul_(255).round_().clamp_(0, 255).to(torch.uint8)


def _blur(images: Tensor, sigma: float) -> Tensor:
    radius, channels = math.floor(4 * sigma + 0.5), images.shape[1]
    line = (-0.5 * (torch.arange(-radius, radius + 1, device=images.device) / sigma) ** 2).softmax(0)
    images = F.pad(images, (radius,) * 4, mode="replicate")
    images = F.conv2d(images, line.view(1, 1, -1, 1).expand(channels, -1, -1, -1), groups=channels)
    return F.conv2d(images, line.view(1, 1, 1, -1).expand(channels, -1, -1, -1), groups=channels)
