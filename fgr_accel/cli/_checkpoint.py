"""The model and the images that `fgr-accel calibrate --data` works on."""

import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timm.utils import natural_key

from fgr_accel._core.image_files import image_files
from fgr_accel._core.models import weights_digest
from fgr_accel._datasets import Images, data_name, load_labelled, match_classes, unlabelled_images
from fgr_accel.calibrators import FILE_NAME, CalibratorInfo
from fgr_accel.cli._predict import best_device
from fgr_accel.hub import (
    CONFIG,
    PROCESSOR,
    WEIGHTS,
    TrainedModel,
    Transform,
    class_names,
    default_preprocessing,
    load_model,
    load_timm_file,
    locate,
    normalisation,
    output_count,
    refuse_folded,
)
from fgr_accel.predictions import Predictions, collect


class _Inputs(torch.utils.data.Dataset[tuple[Any, ...]]):
    def __init__(self, images: Images, transform: Callable[[Any], torch.Tensor]) -> None:
        self.images, self.transform = images, transform

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        domain = [] if self.images.domains is None else [str(self.images.domains[index])]
        return self.transform(self.images.open(index)), int(self.images.labels[index]), *domain


class Job:
    """Everything is opened and checked here, before the model runs."""

    def __init__(self, arguments: Namespace, out: Path, method: CalibratorInfo | None) -> None:
        if min(arguments.batch_size, 1 if arguments.max_images is None else arguments.max_images) < 1:
            raise ValueError("--batch-size and --max-images must be at least 1.")
        self.labelled = method is None or method.needs_labels
        if method is not None and method.needs_domains and arguments.domain_column is None:
            raise ValueError(f"{arguments.method} needs each image's domain. Give --domain-column.")
        if out.is_file() or out.suffix == ".safetensors":
            raise ValueError(f"For a checkpoint, --out is a folder; got {out}.")
        self._load_model(arguments)
        in_place = self.folder is not None and out.resolve() == self.folder.resolve()
        taken = any((out / name).exists() for name in (CONFIG, WEIGHTS))
        if taken and not in_place and not (out / FILE_NAME).exists():
            raise ValueError(f"{out} holds another model or config, which would be replaced. Give another --out.")
        images = self._load_images(arguments)
        # Shuffled, because PseudoCal pairs images within a batch.
        images = images.subset(np.random.default_rng(0).permutation(len(images))[: arguments.max_images])
        self.rows, self.progress = len(images), sys.stderr.isatty()
        inputs = _Inputs(images, Transform(self.preprocessing))
        self.loader = torch.utils.data.DataLoader(
            inputs, arguments.batch_size, num_workers=4 * torch.cuda.is_available()
        )

    def predict(self) -> Predictions:
        return collect(self.model, self.loader, progress=self.progress)

    def normalisation(self) -> tuple[Any, Any]:
        return normalisation(self.model, self.preprocessing)

    def _load_model(self, arguments: Namespace) -> None:
        self.folder: Path | None = None
        if Path(arguments.source).is_file():
            trained = load_timm_file(Path(arguments.source), arguments.model, not arguments.no_ema)
        else:
            self.folder = locate(arguments.source, (CONFIG, WEIGHTS), arguments.revision, None)
            model = load_model(self.folder)
            trained = TrainedModel(model, default_preprocessing(model))
        if trained.preprocessing is None:
            raise ValueError(f"{arguments.source} has no {PROCESSOR}. Save the image processor into it.")
        if trained.class_map and not arguments.labels:
            raise ValueError(f"The model was trained with the class map {trained.class_map}. Give that as --labels.")
        refuse_folded(trained.model, weights_digest(trained.model))
        self.model, self.preprocessing = trained.model.to(best_device()), trained.preprocessing
        self.outputs, self.labels = max(output_count(self.model) or 0, 2), class_names(self.model)
        if arguments.labels:
            lines = Path(arguments.labels).read_text(encoding="utf-8-sig").splitlines()
            self.labels = [line.strip() for line in lines if line.strip()]
            if len(self.labels) != self.outputs:
                raise ValueError(f"{arguments.labels} has {len(self.labels)} names for {self.outputs} classes.")

    def _load_images(self, arguments: Namespace) -> Images:
        self.data_name = data_name(arguments.data)
        files = image_files(Path(arguments.data))
        if not self.labelled and files and arguments.split is None:
            return unlabelled_images(files)
        columns = arguments.image_column, arguments.label_column, arguments.domain_column
        parts, names = load_labelled(arguments.data, *columns, labelled=self.labelled)
        split = arguments.split or (next(iter(parts)) if len(parts) == 1 else "validation")
        if split not in parts:
            raise ValueError(
                f"{arguments.data} has no {split} split, only {list(parts)}. Choose one with --split: one that the "
                "model was not trained on, and that you do not report results on."
            )
        self.data_name += f" ({split})" * (len(parts) > 1)
        images = parts[split]
        if not self.labelled:
            return images
        if self.labels is None and files and self.folder is None and len(names) == self.outputs:
            self.labels = sorted(names, key=natural_key)  # as timm's train.py numbers folders
        order = match_classes(names, self.labels, self.outputs)
        if self.labels is None and len(names) == self.outputs:
            self.labels = [names[index] for index in np.argsort(order)]
        images.labels = order[images.labels]
        return images
