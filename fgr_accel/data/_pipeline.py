"""From decoded images to batches: resizing, augmentation and normalisation."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
import timm.data
import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm.auto import tqdm

from fgr_accel.data._images import Images

Augment = Literal["none", "crop", "crop_flip", "resized_crop"]
_CACHE_BYTES = 2 << 30


class Pixels(torch.utils.data.Dataset[tuple[Tensor, int]]):
    """uint8 images [3, H, W] and their labels. A set that fits in 2 GiB is decoded once, up front.

    Without augmentation this is timm's evaluation transform for `data_config`, short of normalisation.
    "crop" shifts that image by up to an eighth of its side, over black; "crop_flip" mirrors half as well.
    """

    def __init__(self, images: Images, data_config: Mapping[str, Any], augment: Augment = "none") -> None:
        self.images, self.augment = images, augment
        self.transform: Callable[[Any], Tensor] = timm.data.create_transform(
            **data_config, is_training=augment == "resized_crop", scale=(0.35, 1), color_jitter=None, normalize=False
        )
        self.cache: Tensor | None = None
        if augment != "resized_crop" and len(images) * np.prod(data_config["input_size"]) <= _CACHE_BYTES:
            self.cache = torch.empty(len(images), *data_config["input_size"], dtype=torch.uint8)
            for index in tqdm(range(len(images)), desc="Decoding", leave=False, disable=None):
                self.cache[index] = self.transform(images.open(index))

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self.transform(self.images.open(index)) if self.cache is None else self.cache[index]
        if self.augment in ("crop", "crop_flip"):
            height, width = image.shape[1:]
            margin = min(height, width) // 8
            top, left, flip = torch.rand(3).tolist()
            top, left = int(top * (2 * margin + 1)), int(left * (2 * margin + 1))
            image = F.pad(image, (margin,) * 4)[:, top : top + height, left : left + width]
            if self.augment == "crop_flip" and flip < 0.5:
                image = image.flip(2)
        return image, int(self.images.labels[index])


def normalise(pixels: Tensor, data_config: Mapping[str, Any]) -> Tensor:
    mean, std = (torch.tensor(data_config[key]).to(pixels.device, non_blocking=True) for key in ("mean", "std"))
    images = (pixels / 255 - mean[:, None, None]) / std[:, None, None]
    return images.contiguous(memory_format=torch.channels_last)
