"""Decodes labelled images, whatever their mode."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
import pyarrow.compute
import torch
from PIL import Image
from tqdm.auto import tqdm

from fgr_accel._core.arrays import Array
from fgr_accel.data._digests import digest_of_rgb
from fgr_accel.data._rgb import IMAGE_ERRORS, to_channels

IN_DOMAIN = "in_domain"  # the role of test images from the training domains, where the test split is from others
_CHUNK = 64
_MAY_BE_DEEP = (".tif", ".tiff", ".pgm", ".pnm", ".ppm", ".pfm")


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

    def open(self, index: int, channels: int = 3) -> Image.Image:
        """The image as a viewer shows it: grey, RGB or RGBA, for 1, 3 or 4 `channels`."""
        row = int(self.rows[index])
        if isinstance(self.table, np.ndarray):
            image = Image.fromarray(self.table[row])
            return image if channels == 3 else to_channels(image, channels)
        try:
            return to_channels(self.table[row]["image"], channels)
        except IMAGE_ERRORS as error:
            name = self.table.cast_column("image", datasets.Image(decode=False))[row]["image"]["path"] or f"row {row}"
            if isinstance(error, FileNotFoundError):
                raise ValueError(f"The image {name} is missing. Unpack the data set again.") from None
            raise ValueError(f"The image {name} cannot be decoded ({error}). Remove or replace it.") from None

    def has_deep_images(self) -> bool:
        """Whether any image has Pillow's 32-bit integer or float mode. Most formats cannot, and are not opened."""
        if isinstance(self.table, np.ndarray):
            return False
        paths = pyarrow.compute.struct_field(self.table.data.column("image"), "path").to_pylist()
        if not any(path and path.lower().endswith(_MAY_BE_DEEP) for path in paths):
            return False
        with contextlib.suppress(*IMAGE_ERRORS):  # `open` names an unreadable image when it is reached
            return any(self.table[int(row)]["image"].mode in ("I", "F") for row in self.rows)
        return False

    def digests(self) -> Array:
        """Each image's digest, as `ImageDigests.of` gives it: int64 [N]. Files are decoded on torch's threads."""
        if isinstance(self.table, np.ndarray):
            return np.array([digest_of_rgb(self.table[row]) for row in self.rows], np.int64)

        def of_chunk(start: int) -> list[int]:
            indices = range(start, min(start + _CHUNK, len(self)))
            return [digest_of_rgb(np.asarray(self.open(index))) for index in indices]

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            starts = range(0, len(self), _CHUNK)
            chunks = tqdm(pool.map(of_chunk, starts), "Digests", len(starts), leave=False, disable=None, delay=2)
            return np.array([digest for chunk in chunks for digest in chunk], np.int64)


Parts = tuple[dict[str, Images], list[str]]  # the splits by role, and the class names


def draw_share(labels: Array, share: float) -> Array:
    """A mask of about `share` of each class: at least one row of it, but never its last."""
    mask = np.zeros(len(labels), bool)
    order = np.random.default_rng(0).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    for rows in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        mask[rows[: min(max(round(share * len(rows)), 1), len(rows) - 1)]] = True
    return mask
