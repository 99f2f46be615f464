"""Decodes labelled images, whatever their mode."""

from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
from PIL import Image, ImageOps

from fgr_accel.predictions._arrays import Array


def to_rgb(image: Image.Image) -> Image.Image:
    """The image as a viewer shows it: upright, in 8-bit colour, with white behind any transparency."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@dataclass
class Images:
    """Some rows of a table's image column, with their class indices."""

    table: Any  # a datasets.Dataset with the one column `image`
    rows: Array
    labels: Array

    def __len__(self) -> int:
        return len(self.rows)

    def subset(self, index: Array) -> "Images":
        return Images(self.table, self.rows[index], self.labels[index])

    def open(self, index: int) -> Image.Image:
        row = int(self.rows[index])
        try:
            return to_rgb(self.table[row]["image"])
        except OSError as error:
            name = self.table.cast_column("image", datasets.Image(decode=False))[row]["image"]["path"] or f"row {row}"
            raise ValueError(f"The image {name} cannot be decoded ({error}). Remove or replace it.") from None
