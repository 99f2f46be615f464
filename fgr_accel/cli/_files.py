"""Image files without labels, for the commands that work on traffic. One bad file does not stop the others."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm

from fgr_accel._core.arrays import Array
from fgr_accel.cli._runner import Runner
from fgr_accel.data._image_files import image_files
from fgr_accel.data._rgb import IMAGE_ERRORS
from fgr_accel.hub import ImageDigests, Preprocessing


class Loaded(NamedTuple):
    """A file with the model's input [C, H, W], or else with the reason why it cannot be read."""

    file: Path
    image: Tensor | None
    problem: str = ""
    digest: int | None = None


def files_at(path: Path) -> list[Path]:
    found = [path] if path.is_file() else image_files(path)
    if not found:
        raise FileNotFoundError(f"There is no image at {path}.")
    return found


def load_image(file: Path, transform: Preprocessing, *, with_digest: bool) -> Loaded:
    try:
        with Image.open(file) as image:
            digest = int(ImageDigests.of([image])[0]) if with_digest else None
            return Loaded(file, transform(image), digest=digest)
    except IMAGE_ERRORS as error:
        return Loaded(file, None, f"{file} ({error})")


def skipped_files(problems: Sequence[str]) -> str:
    return f"{len(problems)} file(s) are not readable images and were skipped: {'; '.join(problems[:10])}"


class Traffic:
    """Batches of a random sample of the images at `paths`, without those whose digests are among `trained`.

    Attributes:
        total: The number of files.
        files: The file of each row that the last pass gave.
        digests: The digest of each.
    """

    def __init__(
        self, paths: Sequence[str], most: int, transform: Preprocessing, trained: Array, runner: Runner
    ) -> None:
        if most < 1:
            raise ValueError("--max-images must be at least 1.")
        found = list(dict.fromkeys(file for path in paths for file in files_at(Path(path))))
        self._chosen = [found[row] for row in np.random.default_rng(0).permutation(len(found))[:most]]
        self._transform, self._trained, self._runner = transform, set(trained.tolist()), runner
        self.total = len(found)
        self.files: list[Path] = []
        self.digests: list[Any] = []

    def __iter__(self) -> Iterator[Tensor]:
        self.files, self.digests, unreadable = [], [], []
        rows = self._runner.batches(range(len(self._chosen)))
        batches = self._runner.loaded(
            lambda row: load_image(self._chosen[row], self._transform, with_digest=True), rows
        )
        for batch in tqdm(batches, "Predicting", len(rows), leave=False, disable=not sys.stderr.isatty()):
            unreadable += [item.problem for item in batch if item.problem]
            usable: list[Any] = [item for item in batch if not item.problem and item.digest not in self._trained]
            self.files += [item.file for item in usable]
            self.digests += [item.digest for item in usable]
            if usable:
                yield torch.stack([item.image for item in usable])
        self._say_what_was_left_out(unreadable)

    def _say_what_was_left_out(self, unreadable: list[str]) -> None:
        if unreadable:
            warnings.warn(skipped_files(unreadable), stacklevel=2)
        if seen := len(self._chosen) - len(unreadable) - len(self.files):
            warnings.warn(f"Left out {seen:,} images, as the model was trained on them.", stacklevel=2)
        if not self.files:
            raise ValueError(f"None of the {len(self._chosen):,} files is a readable, new image. Give others.")
        if copies := len(self.digests) - len(set(self.digests)):
            warnings.warn(
                f"{copies:,} of the {len(self.files):,} images are copies of others among them. Many copies look like "
                "a change of the traffic.",
                stacklevel=2,
            )
