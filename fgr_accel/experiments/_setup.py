"""Settles every open setting against the data and the model. Bad input is refused before any training."""

import hashlib
import statistics
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import timm.optim
import torch
from torch import Tensor, nn

from fgr_accel._core.arrays import Array
from fgr_accel._core.models import weights_digest
from fgr_accel._datasets import (
    BENCHMARKS,
    DIGITS,
    Corrupted,
    Images,
    Pixels,
    Splits,
    find_folder,
    load_splits,
    locate,
    normalise,
    renumber_labels,
)
from fgr_accel.calibrators import calibrator_info, list_calibrators
from fgr_accel.experiments._checks import check_second_stage, try_model
from fgr_accel.experiments._config import Config
from fgr_accel.experiments._features import Features
from fgr_accel.experiments._methods import Objective, objective
from fgr_accel.experiments._model import build_model, describe_preprocessing
from fgr_accel.hub import class_names, is_transformers, output_count

CLEAN, UNSEEN = "clean", "unseen"
Shift = tuple[str, int]


@dataclass
class Setup:
    config: Config  # with nothing left to a default
    classes: list[str]
    data_config: dict[str, Any]  # timm's description of the preprocessing
    train: Pixels
    validation: Pixels
    test: Pixels
    unseen: dict[str, Pixels]
    corrupted: Corrupted | None
    order: Array  # the model's output for each of the data's classes
    digests: dict[str, str]  # of what the settings only point to
    features: Features | None = None
    regression: bool = False

    def cells(self) -> Iterator[tuple[str, Pixels, Shift | None]]:
        """Each test set in turn: its name, its images, and the corruption that is still to be applied to them."""
        yield CLEAN, self.test, None
        for name, pixels in self.unseen.items():
            yield f"{UNSEEN}/{name}", pixels, None
        count = self.config.shift_images
        clean = self.test if count is None else Pixels(self.test.images.sample(count), self.data_config)
        for name in self.config.shifts:
            for severity in self.config.severities:
                if self.corrupted is None:
                    yield f"{name}/{severity}", clean, (name, severity)
                else:
                    images = self.corrupted.cell(name, severity).sample(count or self.config.max_images)
                    images.labels = self.order[images.labels]
                    yield f"{name}/{severity}", Pixels(images, self.data_config), None

    @property
    def corruptions(self) -> str | None:
        return None if not self.config.shifts else "generated" if self.corrupted is None else "official"

    def inputs(self, pixels: Tensor) -> Tensor:
        return (
            normalise(pixels, self.data_config)
            if self.features is None
            else self.features(pixels)[:, None].to(pixels.device)
        )

    def new_model(self) -> nn.Module:
        """What is trained: the model, or its head alone where features are cached."""
        if self.features is not None:
            return self.features.new_head(reset=self.config.checkpoint is None)
        model: Any = build_model(self.config, len(self.classes))
        return model.to(memory_format=torch.channels_last)

    def release(self) -> None:
        """Give back the memory of what is decoded."""
        self.features = None
        for pixels in (self.train, self.validation, self.test, *self.unseen.values()):
            vars(pixels).pop("cache", None)

    def objective(self, method: str, gamma: float | None) -> Objective:
        counts = torch.from_numpy(np.bincount(self.train.images.labels, minlength=len(self.classes)))
        return objective(method, gamma, self.config.method_args.get(method, {}), counts)


def set_up(config: Config, shifts: Sequence[str] = (), whole: bool = False) -> Setup:
    """`shifts` take the place of the default ones. With `whole`, nothing is held out: every image is a test image."""
    if not timm.optim.list_optimizers(config.optimizer.lower()):
        raise ValueError(f"timm has no optimizer {config.optimizer!r}. Try adamw, momentum or sgd.")
    by_domain = config.penalties() or any("robust" in name for name in config.compare)
    splits = load_splits(
        locate(config.data, config.data_root),
        **config.model_dump(
            include={"image_column", "label_column", "holdout", "test_domain", "train_domain", "validate_in_domain"}
        ),
        domain_column=config.domain_column or ("domain" if by_domain else None),
        whole=whole,
    )
    config = _resolve(config, splits, shifts)
    corrupted = _open_corrupted(config, splits)
    model = build_model(config, len(splits.classes))
    order = _match_classes(splits, model, config) if config.checkpoint else np.arange(len(splits.classes))
    check_second_stage(config)
    data_config = describe_preprocessing(model, config)
    config.image_size = data_config["input_size"][-1]
    if config.augment is None:
        small = data_config["input_size"][-1] <= 64
        config.augment = "crop" if config.data == DIGITS else "crop_flip" if small else "resized_crop"
    try_model(model, config, data_config)

    digests = {"data": _digest(splits.classes, splits.parts())}
    if config.checkpoint:
        digests["weights"] = weights_digest(model)
    if corrupted is not None:
        cells = (corrupted.cell(name, severity) for name in config.shifts for severity in config.severities)
        digests["corrupted set"] = _digest([], cells, sample=2)
    train = Pixels(splits.train.sample(config.max_images), data_config, config.augment)
    validation, test, *others = (Pixels(part.sample(config.max_images), data_config) for part in splits.parts()[1:])
    unseen = dict(zip(splits.unseen, others, strict=True))
    setup = Setup(config, splits.classes, data_config, train, validation, test, unseen, corrupted, order, digests)
    for method in config.method:
        setup.objective(method, None)
    post_hoc = {config.calibrator, *config.compare}
    for info in map(calibrator_info, post_hoc & set(list_calibrators(needs_images=True, needs_labels=True))):
        info.create().check_model(model)
        if len(validation) < info.min_rows:
            raise ValueError(
                f"{info.name} needs {info.min_rows} validation images, got {len(validation)}. Raise --holdout."
            )
    return setup


def _digest(classes: list[str], parts: Iterable[Images], sample: int = 32) -> str:
    """Of the classes, every label, and a sample of the images."""
    digest = hashlib.sha256(repr(classes).encode())
    for part in parts:
        digest.update(part.labels.tobytes())
        for index in np.unique(np.linspace(0, len(part) - 1, sample).astype(int)):
            digest.update(part.open(index).tobytes())
    return digest.hexdigest()


def _resolve(config: Config, splits: Splits, shifts: Sequence[str]) -> Config:
    given, config = config.model_fields_set, config.model_copy()
    trained = config.pretrained or config.checkpoint is not None
    if config.cache_features:
        config.freeze_backbone, config.augment = True, "none"
        if not trained:
            warnings.warn("cache_features freezes a backbone that is random. Add --pretrained.", stacklevel=2)
    if config.freeze_backbone is None:
        config.freeze_backbone = config.checkpoint is not None
    if config.fgr_start is None:
        config.fgr_start = 0 if trained else config.epochs * 4 // 7  # the paper's 200 of 350
    if config.lr is None:
        config.lr = 3e-4 if trained and not config.freeze_backbone else 1e-3
    if config.image_size is None and not trained:
        sample = np.linspace(0, len(splits.train) - 1, 32).astype(int)
        config.image_size = min(statistics.median_low(min(splits.train.open(index).size) for index in sample), 224)
    if "shifts" not in given:
        config.shifts = [] if splits.unseen else list(shifts or config.shifts)
    if not config.shifts and not splits.unseen:
        raise ValueError("There is no shift to test on. Give --shifts, or --test-domain.")
    return config


def _open_corrupted(config: Config, splits: Splits) -> Corrupted | None:
    source = config.corrupted
    name = BENCHMARKS[config.data].corrupted if config.data in BENCHMARKS else None
    if source is None and name and config.data_root and (found := find_folder(config.data_root, name)):
        source = str(found)
    if source is None and name and config.data_root and any(Path(config.data_root).glob(f"{name}.tar*")):
        warnings.warn(f"{name} is not unpacked in {config.data_root}, so corruptions are generated.", stacklevel=2)
    return None if source in (None, "generated") else Corrupted(str(source), splits.classes)


def _match_classes(splits: Splits, model: Any, config: Config) -> Array:
    """Number the labels as the checkpoint's head does."""
    known, outputs = class_names(model), output_count(model) or 0
    try:
        source = locate(config.data, config.data_root)
        folder_order: Any = "text" if is_transformers(model) else "natural"
        match = renumber_labels(
            source, splits.parts(), splits.classes, known=known, outputs=outputs, folder_order=folder_order
        )
    except ValueError as error:
        raise ValueError(
            f"{error} To train a new head, give train_fgr.py --model local-dir:{config.checkpoint} --pretrained."
        ) from None
    order = match.outputs
    named = dict(zip(order.tolist(), splits.classes, strict=True))
    splits.classes = known or [named.get(index, str(index)) for index in range(outputs)]
    return order
