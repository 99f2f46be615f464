"""Decodes labelled images, whatever their mode."""

from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
from PIL import Image

from fgr_accel._core.arrays import Array
from fgr_accel._core.rgb import to_rgb

IN_DOMAIN = "in_domain"  # the role of test images from the training domains, where the test split is from others


@dataclass
class Images:
    """Some rows of a table's image column, with their class indices."""

    table: Any  # a datasets.Dataset with the one column `image`, or a uint8 array [N, H, W, 3]
    rows: Array
    labels: Array
    domains: Array | None = None
    groups: Array | None = None  # [N, G]: the rows of each group, of which a benchmark reports the worst

    def __len__(self) -> int:
        return len(self.rows)

    def subset(self, index: Array) -> "Images":
        domains, groups = (None if column is None else column[index] for column in (self.domains, self.groups))
        return Images(self.table, self.rows[index], self.labels[index], domains, groups)

    def sample(self, count: int | None) -> "Images":
        """At most `count` rows, in their order, by a draw that is always the same."""
        return self.subset(np.sort(np.random.default_rng(0).permutation(len(self))[:count]))

    def open(self, index: int) -> Image.Image:
        row = int(self.rows[index])
        if isinstance(self.table, np.ndarray):
            return Image.fromarray(self.table[row])
        try:
            return to_rgb(self.table[row]["image"])
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            name = self.table.cast_column("image", datasets.Image(decode=False))[row]["image"]["path"] or f"row {row}"
            if isinstance(error, FileNotFoundError):
                raise ValueError(f"The image {name} is missing. Unpack the data set again.") from None
            raise ValueError(f"The image {name} cannot be decoded ({error}). Remove or replace it.") from None


Parts = tuple[dict[str, Images], list[str]]  # the splits by role, and the class names


def draw_share(labels: Array, share: float) -> Array:
    """A mask of about `share` of each class: at least one row of it, but never its last."""
    mask = np.zeros(len(labels), bool)
    order = np.random.default_rng(0).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    for rows in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        mask[rows[: min(max(round(share * len(rows)), 1), len(rows) - 1)]] = True
    return mask
