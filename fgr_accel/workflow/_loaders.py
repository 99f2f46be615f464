"""The loaders that `open_images` returns, and the one rule for which images a step may use."""

import copy
import hashlib
import itertools
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm

from fgr_accel._core.arrays import Array
from fgr_accel._core.inference import SharedBatches, holds_images, split_batch
from fgr_accel._core.processes import Processes
from fgr_accel.data._digests import ImageDigests
from fgr_accel.data._images import digest_of_rgb
from fgr_accel.data._preprocessing import Preprocessing

T = TypeVar("T")
# The share of images that may have a copy with another label. Public data sets have a few, like any label noise.
_MOST_DISPUTED = 0.01
_HASHED_SIDE = 56  # a larger tensor is hashed on a grid of about this many pixels a side


class NoReadableImageError(ValueError):
    """Every file of a source is unreadable."""


class Selection:
    """Which images a step may use: copies count once, and those that the model has seen in a fit are left out.

    Ask `admits` about each image in turn, and then call `finish`.

    Args:
        seen: The hashes of the images that the model was trained and calibrated on.
        keep_calibrated: Leave out only the training images.
    """

    def __init__(self, seen: ImageDigests, *, keep_calibrated: bool = False) -> None:
        calibrated = [] if keep_calibrated else [*map(int, seen.calibrated), *map(int, seen.referenced)]
        self.seen = {*np.asarray(seen.trained).tolist(), *calibrated}
        self._how = "trained or calibrated" if calibrated else "trained"
        self._admitted: set[int] = set()
        self._left_out = self._copies = 0

    def admits(self, digest: int) -> bool:
        if digest in self.seen:
            self._left_out += 1
        elif digest in self._admitted:
            self._copies += 1
        else:
            self._admitted.add(digest)
            return True
        return False

    def finish(self, name: str) -> list[str]:
        """Refuse the images called `name` if none is left, and warn of those that were seen. Returns any notes."""
        total = len(self._admitted) + self._left_out + self._copies
        if self._left_out and not self._admitted:
            raise ValueError(f"The model was {self._how} on all {total:,} images of {name}. Give new ones.")
        if self._left_out:
            message = f"Left out {self._left_out:,} of {total:,} images, as the model was {self._how} on them."
            warnings.warn(message, stacklevel=2)
        return [f"Copies count once, which leaves out {self._copies:,} of {total:,} images."] if self._copies else []


@dataclass
class _Pass:
    """What a complete pass over a loader found."""

    rows: list[int] = field(default_factory=list)
    digests: list[int] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    total: int = 0


@dataclass(eq=False, kw_only=True)
class Loader:
    """Batches of the images that a step may use. `open_images` describes the attributes."""

    name: str
    classes: list[str] | None
    seen: ImageDigests
    keep_calibrated: bool
    max_images: int | None
    opening_notes: list[str] = field(default_factory=list)
    input_size: Sequence[int] | None = None
    _pass: _Pass | None = None

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError

    @property
    def digests(self) -> Array:
        return np.array(self._complete_pass().digests, np.int64)

    @property
    def files(self) -> list[Path] | None:
        return None

    @property
    def unreadable(self) -> list[str]:
        return self._complete_pass().unreadable

    @property
    def total(self) -> int:
        return self._complete_pass().total

    @property
    def notes(self) -> list[str]:
        return self.opening_notes + self._complete_pass().notes

    def _complete_pass(self) -> _Pass:
        if self._pass is None:
            for _ in self:
                pass
        assert self._pass is not None
        return self._pass

    def _selection(self) -> Selection:
        return Selection(self.seen, keep_calibrated=self.keep_calibrated)

    def _for_step(self, seen: ImageDigests, keep_calibrated: bool, max_images: int | None) -> Self:
        """The same images under another step's rule, or this very loader if that changes nothing."""
        other = copy.copy(self)
        other.seen, other.keep_calibrated, other._pass = seen, keep_calibrated, None
        other.max_images = min(filter(None, (self.max_images, max_images)), default=None)
        is_same = other.max_images == self.max_images and other._selection().seen == self._selection().seen
        return self if is_same else other


@dataclass(eq=False, kw_only=True)
class BatchLoader(Loader):
    """A user's own batches. Tensors of images [N, C, H, W] are known by their values; other inputs all pass.

    Attributes:
        only: If it is given, the hashes of the only images to take.
    """

    batches: Iterable[Any]
    only: set[int] | None = None

    def __iter__(self) -> Iterator[Any]:
        found, selection = _Pass(), self._selection()
        for batch in self.batches:
            if not holds_images(batch):
                yield batch
                continue
            images, *others = split_batch(batch)
            self.input_size = tuple(images.shape[1:]) if images.is_floating_point() else None
            digests = _tensor_digests(images) if images.ndim == 4 else None
            rows = list(range(len(images)))
            if digests is not None:
                rows = [row for row in rows if self.only is None or digests[row] in self.only]
                rows = [row for row in rows if selection.admits(digests[row])]
            rows = rows[: None if self.max_images is None else self.max_images - len(found.rows)]
            found.rows += [found.total + row for row in rows]
            found.digests += [] if digests is None else [digests[row] for row in rows]
            found.total += len(images)
            if len(rows) == len(images):
                yield batch
            elif rows:
                yield [images[rows], *(_take(part, rows) for part in others)]
            if len(found.rows) == self.max_images:
                break
        found.notes = selection.finish(self.name) if self._pass is None else self._pass.notes
        self._pass = found

    @property
    def positions(self) -> list[int]:
        """Each image's place among all those of the user's batches."""
        return self._complete_pass().rows


def _tensor_digests(images: Tensor) -> list[int]:
    step = max(min(images.shape[2:]) // _HASHED_SIDE, 1)
    values = images.detach()[:, :, ::step, ::step].to("cpu", torch.float32).contiguous().numpy()
    return [int.from_bytes(hashlib.sha256(image.data).digest()[:8], "little", signed=True) for image in values]


def _take(values: Any, rows: list[int]) -> Any:
    if values is None:
        return None
    return values[rows] if isinstance(values, Tensor | np.ndarray) else [values[row] for row in rows]


class Item(NamedTuple):
    """One image of a source, or the reason why it cannot be read."""

    row: int
    inputs: Tensor | None = None
    digest: int = 0
    problem: str = ""


@dataclass(eq=False, kw_only=True)
class ImageLoader(Loader, SharedBatches):
    """Images that are decoded here, by threads, while the model works on the batch before.

    The first pass finds out which images are used, so that each is decoded once.

    Attributes:
        images: They have `open(row, channels)` and `file(row)`, and `labels` and `domains` for all rows.
        match: How their classes were matched with the model's outputs, if they were.
        is_mapped: Whether a class map did that.
        order: The rows in the order in which they are tried.
        hashes: Whether images are hashed as they are loaded. Only a caller of `_map_rows` can do without.
        reopen: Opens the same source for another model.
    """

    images: Any
    match: Any
    is_mapped: bool
    order: Sequence[int]
    labelled: bool
    preprocessing: Preprocessing
    batch_size: int
    workers: int
    reopen: Callable[..., "ImageLoader"]
    hashes: bool = True
    processes: Processes = field(default_factory=Processes)

    def __iter__(self) -> Iterator[Any]:
        rows = self.order if self._pass is None else self._pass.rows
        items = self._selected(self._loaded(rows)) if self._pass is None else self._loaded(rows)
        hidden = not (sys.stderr.isatty() and self.processes.is_first)
        items = tqdm(items, "Predicting", min(len(rows), self.max_images or len(rows)), leave=False, disable=hidden)
        yield from map(self._collated, _batched(items, self.batch_size))

    def __len__(self) -> int:
        return -(-len(self.dataset) // self.batch_size)

    @property
    def dataset(self) -> list[int]:
        """The rows that are used. As with a `DataLoader`, its length is the number of images."""
        return self._complete_pass().rows

    @property
    def files(self) -> list[Path] | None:
        files = [self.images.file(row) for row in self.dataset]
        return None if None in files else files

    @property
    def notes(self) -> list[str]:
        notes = super().notes
        if self.match is not None and self.match.is_partial:
            notes.insert(1, "The model's other outputs stay, and are wrong answers here. --only-classes removes them.")
        return notes

    def open(self, position: int) -> Image.Image:
        """The image at this position of a pass, in RGB and before any preprocessing."""
        return self.images.open(self.dataset[position], 3)

    def _with_rows(self, rows: list[int]) -> Self:
        """A loader of some of its `dataset`."""
        part, whole = copy.copy(self), self._complete_pass()
        digest_of = dict(zip(whole.rows, whole.digests, strict=True))
        part.order, part._pass = rows, replace(whole, rows=rows, digests=[digest_of[row] for row in rows])
        return part

    def _map(self, run: Callable[[Any], T]) -> Iterator[T]:
        if self.processes.count == 1:
            return map(run, self)
        return (result for _, result in self._map_rows(run, self.dataset))  # type: ignore[misc]

    def _map_rows(self, run: Callable[[Any], T], rows: Sequence[int]) -> Iterator[tuple[list[Item], T | None]]:
        """Each batch's items, with the result of `run` on the readable ones. The processes take turns at batches."""

        def work_on(items: list[Item]) -> tuple[list[Item], T | None]:
            readable = [item for item in items if not item.problem]
            return [item._replace(inputs=None) for item in items], run(self._collated(readable)) if readable else None

        batches = list(_batched(rows, self.batch_size))
        own = _batched(self._loaded(itertools.chain(*self.processes.own(batches))), self.batch_size)
        return self.processes.gather(map(work_on, own), len(batches))

    def _complete_pass(self) -> _Pass:
        """Without a pass so far, the processes share the work of hashing the images."""
        if self._pass is None:
            parts = list(_batched(self.order, self.batch_size))
            own = (list(self._loaded(rows, with_inputs=False)) for rows in self.processes.own(parts))
            for _ in self._selected(itertools.chain.from_iterable(self.processes.gather(own, len(parts)))):
                pass
        assert self._pass is not None
        return self._pass

    def _selected(self, items: Iterable[Item]) -> Iterator[Item]:
        found, selection = _Pass(total=len(self.order)), self._selection()
        row_of: dict[int, int] = {}
        disputed = []
        for item in items:
            if item.problem:
                found.unreadable.append(item.problem)
            elif selection.admits(item.digest):
                found.rows.append(item.row)
                found.digests.append(item.digest)
                row_of[item.digest] = item.row
                yield item
                if len(found.rows) == self.max_images:
                    break
            elif self.labelled and item.digest in row_of:
                pair = row_of[item.digest], item.row
                disputed += [] if np.array_equal(*self.images.labels[list(pair)]) else [pair]
        found.notes = selection.finish(self.name)
        if disputed:
            example = " and ".join(map(self.images.name, disputed[0]))
            problem = f"{len(disputed):,} image(s) have a copy with another label, such as {example}."
            if len(disputed) > _MOST_DISPUTED * len(found.rows):
                raise ValueError(f"{problem} Remove the copies that are labelled wrongly.")
            warnings.warn(f"{problem} Each has one of its labels, taken at random.", stacklevel=2)
        if not found.rows:
            raise NoReadableImageError(
                f"None of the files of {self.name} is a readable image. {skipped_files(found.unreadable)}"
            )
        if found.unreadable:
            warnings.warn(skipped_files(found.unreadable), stacklevel=2)
        self._pass = found

    def _loaded(self, rows: Iterable[int], with_inputs: bool = True) -> Iterator[Item]:
        with ThreadPoolExecutor(self.workers) as pool:
            started = (
                pool.map(lambda row: self._load(row, with_inputs), part) for part in _batched(rows, self.batch_size)
            )
            following = next(started, None)
            while following is not None:
                current, following = following, next(started, None)
                yield from current

    def _load(self, row: int, with_inputs: bool) -> Item:
        """A labelled image must be readable, since leaving it out could bias what is measured."""
        try:
            image = self.images.open(row, 3)
            digest = digest_of_rgb(np.asarray(image)) if self.hashes else 0
            if self.preprocessing.channels == 4:
                image = self.images.open(row, 4)
            return Item(row, self.preprocessing(image) if with_inputs else None, digest)
        except ValueError as error:
            if self.labelled or self._pass is not None:
                raise
            name = self.images.name(row)
            return Item(row, problem=str(error) if name in str(error) else f"{name}: {error}")

    def _collated(self, items: list[Any]) -> Any:
        rows, inputs = [item.row for item in items], torch.stack([item.inputs for item in items])
        if not self.labelled:
            return inputs
        if self.match is not None and any(len(outputs) > 1 for outputs in self.match.groups.values()):
            raise ValueError(
                "This class map gives a class several outputs. Make a model for it with `calibrate` first."
            )
        labels, domains = torch.as_tensor(self.images.labels[rows]), self.images.domains
        return (inputs, labels) if domains is None else (inputs, labels, domains[rows].astype(str).tolist())


def skipped_files(problems: Sequence[str]) -> str:
    return f"{len(problems)} file(s) are not readable images and were skipped. {' '.join(problems[:10])}"


def _batched(values: Iterable[T], size: int) -> Iterator[list[T]]:
    values = iter(values)
    while batch := list(itertools.islice(values, size)):
        yield batch
