"""Decodes labelled images, whatever their mode."""

from dataclasses import dataclass
from typing import Any

import datasets
from PIL import Image

from fgr_accel.data._colour import to_rgb
from fgr_accel.predictions._arrays import Array


@dataclass
class Images:
    """Some rows of a table's image column, with their class indices."""

    table: Any  # a datasets.Dataset with the one column `image`
    rows: Array
    labels: Array
    domains: Array | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def subset(self, index: Array) -> "Images":
        return Images(
            self.table, self.rows[index], self.labels[index], None if self.domains is None else self.domains[index]
        )

    def open(self, index: int) -> Image.Image:
        row = int(self.rows[index])
        try:
            return to_rgb(self.table[row]["image"])
        except OSError as error:
            name = self.table.cast_column("image", datasets.Image(decode=False))[row]["image"]["path"] or f"row {row}"
            raise ValueError(f"The image {name} cannot be decoded ({error}). Remove or replace it.") from None
