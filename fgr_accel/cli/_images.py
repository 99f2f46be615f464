"""The images of `--data` that are new to a checkpoint, with their labels numbered as its outputs."""

import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from fgr_accel._core.arrays import Array
from fgr_accel.cli._runner import Loader, Runner
from fgr_accel.hub import Checkpoint, Preprocessing
from fgr_accel.hub._layout import PROCESSOR

T = TypeVar("T")


def preprocessing_for(checkpoint: Checkpoint, source: str) -> Preprocessing:
    if checkpoint.tokenizer is not None:
        raise ValueError(
            f"{source} classifies text, and the commands run models on images. In Python, use collect() and "
            "load_calibrated(); the commands take the predictions file that you save."
        )
    if checkpoint.preprocessing is None:
        raise ValueError(f"{source} has no {PROCESSOR}. Save the image processor into it.")
    return checkpoint.preprocessing


class HeldOutImages:
    """A folder, Parquet or Hub id of images, shuffled, without those that the checkpoint has seen.

    Args:
        arguments: The command's flags. Those that it lacks count as not given.
        data: Where the images are.
        checkpoint: Its class names and its digests are used.
        runner: Every process must make this object, and must call `map`.
        splits: The splits to take where there are several, the preferred one first.
        labelled: Whether labels are needed.
        may_have_calibrated: Keep the images that the calibrator was fitted on.

    Attributes:
        name: What a card calls them.
        digests: Each image's digest.
        class_names: The model's, completed from the data's where the model has none.
    """

    def __init__(
        self,
        arguments: Namespace,
        data: str,
        checkpoint: Checkpoint,
        runner: Runner,
        *,
        splits: Sequence[str] = ("test", "validation"),
        labelled: bool = True,
        may_have_calibrated: bool = False,
    ) -> None:
        self._flags, self._checkpoint, self._runner = vars(arguments), checkpoint, runner
        self._most = self._flags.get("max_images")
        if self._most is not None and self._most < 1:
            raise ValueError("--max-images must be at least 1.")
        self.preprocessing, self.class_names = preprocessing_for(checkpoint, "The checkpoint"), checkpoint.labels
        images = self._open(data, splits, labelled)
        self.images, self.digests = self._new_to_the_model(images, may_have_calibrated)
        self.progress = sys.stderr.isatty() and runner.processes.is_first

    def __len__(self) -> int:
        return len(self.images)

    @property
    def domains(self) -> Array | None:
        return None if self.images.domains is None else self.images.domains.astype(str)

    def map(self, run: Callable[[Tensor], T]) -> list[T]:
        """`run` on each batch of inputs [N, C, H, W], shared out among the processes."""
        rows, runner = range(len(self)), self._runner
        results = runner.map(lambda inputs: run(torch.stack(inputs)), self._input, rows)
        return list(tqdm(results, "Predicting", len(runner.batches(rows)), leave=False, disable=not self.progress))

    def loader(self, rows: range | None = None) -> Loader:
        """Batches of these rows, or of all, with their labels."""
        rows = range(len(self)) if rows is None else rows
        return Loader(self._runner, lambda row: (self._input(row), int(self.images.labels[row])), rows)

    def _input(self, row: int) -> Tensor:
        return self.preprocessing(self.images.open(row, self.preprocessing.channels))

    def _say(self, text: str) -> None:
        print(text, file=sys.stderr if self._flags.get("json") else sys.stdout)

    def _open(self, data: str, splits: Sequence[str], labelled: bool) -> Any:
        from fgr_accel.data._labelled import open_data

        checkpoint = self._checkpoint
        opened = open_data(
            data,
            known=checkpoint.labels,
            outputs=checkpoint.num_classes or 0,
            multilabel=checkpoint.task == "multilabel",
            labelled=labelled,
            folder_order=checkpoint.folder_order,
            preferred=splits,
            encoding=self._flags.get("encoding") or "utf-8",
            **{key: self._flags.get(key) for key in ("split", "image_column", "label_column", "domain_column")},
        )
        self.name = opened.name
        self._say_if_unrecorded(opened.split or "train")
        if opened.match is not None:
            self._say(opened.match.describe())
            self.class_names = opened.match.output_names
        return opened.images

    def _say_if_unrecorded(self, split: str) -> None:
        """Without digests, only a name can show that these are the training images."""
        if len(self._checkpoint.digests.trained):
            return
        self._say("The checkpoint does not record its training images, so these are taken to be new to it.")
        if split == "train" and self.name in (self._checkpoint.training_data, "train", "training"):
            warnings.warn(
                f"By its name, {self.name} holds the model's training images. A calibrator that is fitted on those "
                "stays overconfident, and results on them overstate the accuracy. Use held-out images.",
                stacklevel=2,
            )

    def _new_to_the_model(self, images: Any, may_have_calibrated: bool) -> tuple[Any, Array]:
        """At most --max-images, and their digests. They are shuffled, because PseudoCal pairs images in a batch."""
        known = self._checkpoint.digests
        seen, how = known.trained, "trained"
        if not may_have_calibrated and len(known.calibrated):
            seen, how = np.concatenate([seen, known.calibrated]), "trained or calibrated"
        images = images.subset(np.random.default_rng(0).permutation(len(images)))
        wanted, processes = self._most or len(images), self._runner.processes
        digests, new = np.zeros(0, np.int64), np.zeros(0, np.int64)
        while len(new) < wanted and len(digests) < len(images):
            parts = np.array_split(np.arange(len(digests), min(len(digests) + wanted, len(images))), processes.count)
            own = (images.subset(part).digests() for part in processes.own(parts))
            digests = np.concatenate([digests, *processes.gather(own, len(parts))])
            new = np.flatnonzero(~np.isin(digests, seen))
        if not len(new):
            raise ValueError(f"The model was {how} on all {len(images):,} images of {self.name}. Give new ones.")
        if len(new) < len(digests):
            warnings.warn(
                f"Left out {len(digests) - len(new):,} of {len(digests):,} images, as the model was {how} on them.",
                stacklevel=2,
            )
        new = new[:wanted]
        if copies := len(new) - len(np.unique(digests[new])):
            warnings.warn(
                f"{copies:,} of the {len(new):,} images are copies of others among them, so held-out results may look "
                "better than they are.",
                stacklevel=2,
            )
        return images.subset(new), digests[new]
