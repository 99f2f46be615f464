"""Decodes labelled images, whatever their mode."""

import contextlib
import functools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from tqdm.auto import tqdm

from fgr_accel._core.arrays import Array
from fgr_accel.data._digests import digest_of_rgb
from fgr_accel.data._rgb import IMAGE_ERRORS, fills_16_bits, to_channels

IN_DOMAIN = "in_domain"  # the role of test images from the training domains, where the test split is from others
_CHUNK = 64


@dataclass
class Images:
    """Some rows of a table's image column, with their class indices."""

    table: Any  # a list of files, a datasets.Dataset with the one column `image`, or a uint8 array [N, H, W, 3]
    rows: Array
    labels: Array
    domains: Array | None = None
    groups: Array | None = None  # [N, G]: the rows of each group, of which a benchmark reports the worst

    @classmethod
    def of_files(cls, files: Iterable[Path | str], labels: Any = None) -> "Images":
        """Files, which are not touched until they are opened. Without `labels` [N], each has the class 0."""
        paths = [str(file) for file in files]
        return cls(paths, np.arange(len(paths)), np.asarray([0] * len(paths) if labels is None else labels, np.int64))

    def __len__(self) -> int:
        return len(self.rows)

    def subset(self, index: Array) -> "Images":
        domains, groups = (None if column is None else column[index] for column in (self.domains, self.groups))
        return Images(self.table, self.rows[index], self.labels[index], domains, groups)

    def sample(self, count: int | None) -> "Images":
        """At most `count` rows, in their order, by a draw that is always the same."""
        return self.subset(np.sort(np.random.default_rng(0).permutation(len(self))[:count]))

    def file(self, index: int) -> Path | None:
        """The image's own file. None for one inside a table or an array."""
        return Path(self.table[self.rows[index]]) if isinstance(self.table, list) else None

    def name(self, index: int) -> str:
        """What a message or a table calls the image: its file, the name that its table stores, or else its row."""
        row = int(self.rows[index])
        if isinstance(self.table, list | np.ndarray):
            return str(self.file(index) or f"row {row}").encode(errors="backslashreplace").decode()
        return self.table.with_format("arrow")[row]["image"][0]["path"].as_py() or f"row {row}"

    def open(self, index: int, channels: int = 3) -> Image.Image:
        """The image as a viewer shows it: grey, RGB or RGBA, for 1, 3 or 4 `channels`."""
        try:
            return to_channels(self._decode(int(self.rows[index])), channels, lambda: self._fill_16_bits)
        except FileNotFoundError:
            raise ValueError(f"The image {self.name(index)} is missing. Unpack the data set again.") from None
        except IMAGE_ERRORS as error:
            raise ValueError(f"The image {self.name(index)} cannot be read ({error}). Remove or replace it.") from None

    def _decode(self, row: int) -> Image.Image:
        if isinstance(self.table, np.ndarray):
            return Image.fromarray(self.table[row])
        if not isinstance(self.table, list):
            return self.table[row]["image"]
        with Image.open(self.table[row]) as image:
            image.load()
        return image

    @functools.cached_property
    def _fill_16_bits(self) -> bool:
        """Whether most 16-bit images of the table use that range, judging by up to 64 of them."""
        votes: list[bool | None] = []
        for row in np.random.default_rng(0).permutation(len(self.table))[:1024].tolist():
            with contextlib.suppress(*IMAGE_ERRORS):  # `open` names an unreadable image when it is reached
                votes.append(fills_16_bits(self._decode(row)))
            if len(votes) - votes.count(None) == 64:
                break
        return votes.count(True) >= max(votes.count(False), 1)

    def digests(self) -> Array:
        """Each image's digest, as `ImageDigests.of` gives it: int64 [N]. Files are decoded on torch's threads."""
        if isinstance(self.table, np.ndarray):
            return np.array([digest_of_rgb(self.table[row]) for row in self.rows], np.int64)

        def of_chunk(start: int) -> list[int]:
            indices = range(start, min(start + _CHUNK, len(self)))
            return [digest_of_rgb(np.asarray(self.open(index))) for index in indices]

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            starts = range(0, len(self), _CHUNK)
            chunks = tqdm(pool.map(of_chunk, starts), "Hashing", len(starts), leave=False, disable=None, delay=2)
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
