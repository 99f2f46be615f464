"""Random shifts and flips. They are drawn image by image on the CPU, and applied to a whole batch on any device."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from fgr_accel._core.limits import Augment


@dataclass(frozen=True)
class RandomShift:
    """Pads an image, crops it back to its size at a random place, and may mirror it.

    Attributes:
        margin: The padding in pixels, which is the largest shift.
        flip: "alternating" mirrors an image in every other epoch. That suits short trainings, in which random flips
            would show some images one way only (arXiv 2404.00498).
        border: What the padding holds: black, or the image's reflection.
    """

    margin: int
    flip: Literal["never", "random", "alternating"]
    border: Literal["constant", "reflect"] = "constant"

    def draw(self, index: int, epoch: int) -> tuple[int, int, int]:
        """One image's top, left, and 1 if it is mirrored, from torch's global generator."""
        places = 2 * self.margin + 1
        if self.flip == "alternating":
            top, left = torch.randint(places, (2,)).tolist()
            return top, left, (index + epoch) % 2
        down, across, coin = torch.rand(3).tolist()
        return int(down * places), int(across * places), int(self.flip == "random" and coin < 0.5)

    def __call__(self, images: Tensor, draws: Tensor) -> Tensor:
        """Apply `draws` [N, 3] to `images` [N, C, H, W] on the same device, without waiting for it."""
        count, _, height, width = images.shape
        top, left, mirrored = draws.unbind(1)
        crops = F.pad(images, (self.margin,) * 4, mode=self.border).unfold(2, height, 1).unfold(3, width, 1)
        images = crops[torch.arange(count, device=images.device), :, top, left]
        if self.flip != "never":
            images = torch.where(mirrored.bool()[:, None, None, None], images.flip(3), images)
        return images.contiguous()


def shift_for(augment: Augment, side: int, margin: int | None = None) -> RandomShift | None:
    """The shift that `augment` names, if any, for images whose shorter side is `side`. `margin` replaces its own."""
    if margin is not None and margin >= side:
        raise ValueError(f"A crop padding of {margin} would move a {side} px image out of view. Lower --crop-padding.")
    if augment == "alternating_flip":
        return RandomShift(side // 16 if margin is None else margin, "alternating", "reflect")
    if augment in ("crop", "crop_flip"):
        return RandomShift(side // 8 if margin is None else margin, "random" if augment == "crop_flip" else "never")
    if margin is not None:
        raise ValueError(f"--crop-padding has no effect with --augment {augment}. Leave it out.")
    return None
