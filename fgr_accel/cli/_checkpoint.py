"""The model and the images that `fgr-accel calibrate --data` works on, and the checkpoint that it writes."""

import sys
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from fgr_accel._core.arrays import Array
from fgr_accel._core.classes import read_class_names
from fgr_accel._core.folders import restore_if_interrupted
from fgr_accel._core.image_files import image_files
from fgr_accel._core.models import logits_of, weights_digest
from fgr_accel._datasets import Images, data_name, has_parquet, load_labelled, renumber_labels, unlabelled_images
from fgr_accel.calibrators import FILE_NAME, Calibrator, CalibratorInfo
from fgr_accel.cli._runner import Loader, Runner
from fgr_accel.hub import (
    CONFIG,
    PROCESSOR,
    WEIGHTS,
    Contents,
    Evaluation,
    ImageDigests,
    library_of,
    load_checkpoint,
    pair,
    refuse_folded,
    write_checkpoint,
)
from fgr_accel.predictions import Predictions, to_model


class Job:
    """Everything is opened and checked here, before the model runs."""

    def __init__(self, arguments: Namespace, runner: Runner, out: Path, method: CalibratorInfo | None) -> None:
        if arguments.max_images is not None and arguments.max_images < 1:
            raise ValueError("--max-images must be at least 1.")
        if method is not None and method.needs_domains and arguments.domain_column is None:
            raise ValueError(f"{arguments.method} needs each image's domain. Give --domain-column.")
        if out.is_file() or out.suffix == ".safetensors":
            raise ValueError(f"For a checkpoint, --out is a folder; got {out}.")
        self.arguments, self.runner, self.out = arguments, runner, out
        self._load_model()
        if runner.processes.is_first:
            self._check_out()
        images = self._load_images(labelled=method is None or method.needs_labels)
        self.images, self.digests = self._new_to_the_model(images)
        self.rows, self.progress = len(self.images), sys.stderr.isatty() and runner.processes.is_first

    def predict(self) -> Predictions:
        """The model's logits for all the images. Every process must call this."""
        rows = range(self.rows)
        batches = self.runner.map(self._logits, self._input, rows)
        shown = tqdm(batches, "Predicting", len(self.runner.batches(rows)), leave=False, disable=not self.progress)
        domains = None if self.images.domains is None else self.images.domains.astype(str)
        return Predictions(logits=torch.cat(list(shown)), labels=self.images.labels, domains=domains)

    def loader(self, rows: range) -> Loader:
        """Batches of these images with their labels."""
        return Loader(self.runner, lambda row: (self._input(row), int(self.images.labels[row])), rows)

    def normalisation(self) -> tuple[Any, Any]:
        return self.preprocessing.mean, self.preprocessing.std

    def save(self, calibrator: Calibrator, evaluation: Evaluation | None) -> None:
        """Write the checkpoint, and say what became of the old one and who will apply the calibrator."""
        source = self.arguments.source
        contents = Contents(
            self.model,
            calibrator,
            pair(self.model, calibrator),
            labels=self.labels,
            preprocessing=self.preprocessing,
            fitted_on=f"{self.rows:,} images of {self.data_name}",
            evaluation=evaluation,
            digests=ImageDigests(trained=self.checkpoint.digests.trained, calibrated=self.digests[: self.rows]),
            metadata={} if Path(source).expanduser().exists() else {"base_model": source},
            source=self.checkpoint.folder,
        )
        kept = write_checkpoint(contents, self.out, fold=self.arguments.fold, keep_replaced=True)
        print(f"\nWrote {self.out}")
        if kept is not None:
            print(f"It held other weights. That checkpoint is now in {kept}")
        if not self.arguments.fold:
            print(
                f"Plain {library_of(self.model)} and transformers.pipeline serve it without its calibrator. Load it "
                "with fgr_accel.load_calibrated, or calibrate with --fold."
            )

    def _input(self, row: int) -> Tensor:
        return self.preprocessing(self.images.open(row, self.preprocessing.channels))

    @torch.no_grad()
    def _logits(self, inputs: list[Tensor]) -> Tensor:
        logits = logits_of(self.model(to_model(torch.stack(inputs), self.model)))
        return logits.to("cpu", torch.promote_types(logits.dtype, torch.float32))

    def _load_model(self) -> None:
        arguments = self.arguments
        labels = read_class_names(arguments.labels) if arguments.labels else None
        self.checkpoint = load_checkpoint(
            arguments.source,
            model=arguments.model,
            labels=labels,
            ema=not arguments.no_ema,
            revision=arguments.revision,
        )
        if self.checkpoint.preprocessing is None:
            raise ValueError(f"{arguments.source} has no {PROCESSOR}. Save the image processor into it.")
        refuse_folded(self.checkpoint.model, weights_digest(self.checkpoint.model))
        self.model = self.checkpoint.model.to(self.runner.device)
        self.preprocessing, self.labels = self.checkpoint.preprocessing, self.checkpoint.labels

    def _check_out(self) -> None:
        restore_if_interrupted(self.out)
        in_place = self.checkpoint.folder is not None and self.out.resolve() == self.checkpoint.folder.resolve()
        taken = any((self.out / name).exists() for name in (CONFIG, WEIGHTS))
        if taken and not in_place and not (self.out / FILE_NAME).exists():
            raise ValueError(f"{self.out} holds another model or config, which would be replaced. Give another --out.")

    def _load_images(self, labelled: bool) -> Images:
        arguments = self.arguments
        self.data_name, folder = data_name(arguments.data), Path(arguments.data).expanduser()
        if not labelled and arguments.split is None and not has_parquet(folder) and (files := image_files(folder)):
            self._say_if_unrecorded("train")
            return unlabelled_images(files)
        columns = arguments.image_column, arguments.label_column, arguments.domain_column
        parts, names = load_labelled(arguments.data, *columns, labelled=labelled)
        split = arguments.split or (next(iter(parts)) if len(parts) == 1 else "validation")
        if split not in parts:
            raise ValueError(
                f"{arguments.data} has no {split} split, only {list(parts)}. Choose one with --split: one that the "
                "model was not trained on, and that you do not report results on."
            )
        self._say_if_unrecorded(split)
        if len(parts) > 1:
            self.data_name += f" ({split})"
        if labelled:
            match = renumber_labels(
                arguments.data,
                [parts[split]],
                names,
                known=self.labels,
                outputs=self.checkpoint.num_classes or 0,
                folder_order=self.checkpoint.folder_order,
            )
            print(match.describe())
            self.labels = match.output_names
        return parts[split]

    def _say_if_unrecorded(self, split: str) -> None:
        """Without digests, only a name can show that these are the training images."""
        if len(self.checkpoint.digests.trained):
            return
        print("The checkpoint does not record its training images, so these are taken to be new to it.")
        if split == "train" and self.data_name in (self.checkpoint.training_data, "train", "training"):
            warnings.warn(
                f"By its name, {self.arguments.data} holds the model's training images. A calibrator that is fitted "
                "on those stays overconfident, and its card overstates the accuracy. Use held-out images.",
                stacklevel=2,
            )

    def _new_to_the_model(self, images: Images) -> tuple[Images, Array]:
        """At most --max-images that the model was not trained on, and their digests.

        They are shuffled, because PseudoCal pairs images within a batch.
        """
        images = images.subset(np.random.default_rng(0).permutation(len(images)))
        wanted, known = self.arguments.max_images or len(images), self.checkpoint.digests
        digests, new, processes = np.zeros(0, np.int64), np.zeros(0, np.int64), self.runner.processes
        while len(new) < wanted and len(digests) < len(images):
            parts = np.array_split(np.arange(len(digests), min(len(digests) + wanted, len(images))), processes.count)
            own = (images.subset(part).digests() for part in processes.own(parts))
            digests = np.concatenate([digests, *processes.gather(own, len(parts))])
            new = np.flatnonzero(~known.was_trained_on(digests))
        if not len(new):
            raise ValueError(f"The model was trained on all {len(images):,} images of {self.data_name}. Give new ones.")
        if len(new) < len(digests):
            warnings.warn(
                f"Left out {len(digests) - len(new):,} of {len(digests):,} images, as the model was trained on them.",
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
