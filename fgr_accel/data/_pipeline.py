"""From decoded images to batches: resizing, augmentation and normalisation."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import timm.data
import torch
from PIL import Image
from timm.data import auto_augment
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.functional import pil_to_tensor, to_pil_image
from tqdm.auto import tqdm

from fgr_accel._core.limits import Augment
from fgr_accel.data._images import Images
from fgr_accel.data._preprocessing import Preprocessing

_CACHE_BYTES = 2 << 30


@dataclass(frozen=True)
class RandomShift:
    """Pads an image, crops it back to its size at a random place, and may mirror it.

    The draws are made image by image on the CPU, and applied to a whole batch on any device.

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


class Pixels(torch.utils.data.Dataset[tuple[Tensor, int]]):
    """uint8 images [C, H, W] and their labels. A set that fits in 2 GiB is decoded once, when first used.

    Without augmentation these are the `pixels` of `preprocessing`, which may be given as timm's data config.
    An `augment` that shifts and flips them is in `shift`, and `margin` replaces its padding.
    """

    def __init__(
        self,
        images: Images,
        preprocessing: Preprocessing | Mapping[str, Any],
        augment: Augment = "none",
        margin: int | None = None,
    ) -> None:
        self.images, self.epoch = images, 0
        self.preprocessing = Preprocessing(preprocessing) if isinstance(preprocessing, Mapping) else preprocessing
        self.shape = self.preprocessing.input_size
        self.shift = shift_for(augment, min(self.shape[1:]), margin)
        self.transform: Callable[[Any], Tensor] = self.preprocessing.pixels
        if augment == "resized_crop":
            self.transform = timm.data.create_transform(
                **self.preprocessing.data_config, is_training=True, scale=(0.35, 1), color_jitter=None, normalize=False
            )
        self.in_memory = augment != "resized_crop" and bool(len(images) * np.prod(self.shape) <= _CACHE_BYTES)

    @functools.cached_property
    def cache(self) -> Tensor:
        table, config = self.images.table, self.preprocessing.data_config
        uncropped = config["crop_pct"] == 1 and not config.get("crop_border_pixels")
        if isinstance(table, np.ndarray) and uncropped and table.shape[1:] == (*self.shape[1:], self.shape[0]):
            return torch.from_numpy(table[self.images.rows]).permute(0, 3, 1, 2).contiguous()
        cache = torch.empty(len(self.images), *self.shape, dtype=torch.uint8)
        for index in tqdm(range(len(self.images)), desc="Decoding", leave=False, disable=None):
            cache[index] = self._decode(index)
        return cache

    def _decode(self, index: int) -> Tensor:
        return self.transform(self.images.open(index, self.shape[0]))

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, label = self.unshifted(index)
        if self.shift is not None:
            image = self.shift(image[None], torch.tensor([self.shift.draw(index, self.epoch)]))[0]
        return image, label

    def unshifted(self, index: int) -> tuple[Tensor, int]:
        return self.cache[index] if self.in_memory else self._decode(index), int(self.images.labels[index])


class Unshifted(torch.utils.data.Dataset[tuple[Tensor, int]]):
    """The rows of `pixels` before its `shift`, for a loop that applies that to whole batches."""

    def __init__(self, pixels: Pixels) -> None:
        self.pixels, self.in_memory = pixels, pixels.in_memory

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.pixels.unshifted(index)


class AugMixViews(torch.utils.data.Dataset[tuple[Tensor, int]]):
    """Each image with two AugMix views of it (arXiv 1912.02781), as [3, 3, H, W]."""

    in_memory = False  # the views are worth loader processes

    def __init__(self, pixels: Pixels) -> None:
        # timm's default list adds contrast and brightness, which the paper leaves out because they are test shifts.
        names = ["AutoContrast", "Equalize", "PosterizeIncreasing", "SolarizeIncreasing", "Rotate"]
        names += ["ShearX", "ShearY", "TranslateXRel", "TranslateYRel"]
        settings = {"magnitude_std": math.inf, "translate_pct": 1 / 3, "img_mean": (0, 0, 0)}
        operations = auto_augment.augmix_ops(3, settings | {"interpolation": Image.Resampling.BILINEAR}, names)
        self.pixels, self.mix = pixels, auto_augment.AugMixAugment(operations)
        pixels[0]  # decode before the loader processes are forked

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, label = self.pixels[index]
        picture = to_pil_image(image)
        return torch.stack([image, pil_to_tensor(self.mix(picture)), pil_to_tensor(self.mix(picture))]), label


class RandAugmented(torch.utils.data.Dataset[tuple[Tensor, int]]):
    """Each image after RandAugment (arXiv 1909.13719), with the settings that timm's training recipes commonly use."""

    in_memory = False  # the operations are worth loader processes

    def __init__(self, pixels: Pixels) -> None:
        settings = {"img_mean": (128,) * pixels.shape[0]}
        self.pixels, self.change = pixels, auto_augment.rand_augment_transform("rand-m9-mstd0.5-inc1", settings)
        pixels[0]  # decode before the loader processes are forked

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, label = self.pixels[index]
        return pil_to_tensor(self.change(to_pil_image(image))), label


def normalise(pixels: Tensor, preprocessing: Preprocessing) -> Tensor:
    """A batch of pixels [N, C, H, W] as the model's input, in the channels-last layout."""
    return preprocessing.normalise(pixels).contiguous(memory_format=torch.channels_last)


class Inputs(torch.utils.data.Dataset[tuple[Tensor, Any]]):
    """Stands in for `Pixels`: token ids if there is a tokenizer, and else the bands of a satellite image."""

    in_memory = False

    def __init__(self, images: Images, tokenizer: Any = None) -> None:
        self.images, self.tokenizer = images, tokenizer

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        item, label = self.images.table[self.images.rows[index]], self.images.labels[index]
        if self.tokenizer is not None:
            return torch.tensor(self.tokenizer(item, truncation=True, padding="max_length")["input_ids"]), label
        try:
            with np.load(item) as stored:
                return torch.from_numpy(stored["x"]).float(), label
        except (EOFError, KeyError, OSError, ValueError) as error:
            raise ValueError(f"The image {item} cannot be read ({error}). Unpack the data set again.") from None
