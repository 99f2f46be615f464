"""Image classification."""

import hashlib
import statistics
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fgr_accel._core.arrays import Array
from fgr_accel._core.classes import ClassMatch
from fgr_accel._core.files import read_json
from fgr_accel._core.models import weights_digest
from fgr_accel.data._benchmarks import BENCHMARKS
from fgr_accel.data._catalogue import find_folder, locate
from fgr_accel.data._corrupted import Corrupted
from fgr_accel.data._folders import plain
from fgr_accel.data._images import Images
from fgr_accel.data._labelled import match_data
from fgr_accel.data._pipeline import Pixels, Unshifted, normalise
from fgr_accel.data._splits import Splits, load_splits
from fgr_accel.data._tables import DIGITS, data_name
from fgr_accel.experiments._batches import scoring_batches
from fgr_accel.experiments._checks import check_calibrators, check_input_size, needs_domains
from fgr_accel.experiments._config import Config
from fgr_accel.experiments._identity import digest
from fgr_accel.experiments._leaks import SplitDigests
from fgr_accel.experiments._methods import Method, method_info
from fgr_accel.experiments._model import ModelSource
from fgr_accel.experiments._task import Scores, TestSet, TrainingSet
from fgr_accel.experiments._tasks._classification import ClassificationTask
from fgr_accel.hub import Checkpoint, ImageDigests, save_calibrated
from fgr_accel.hub._model_libraries import output_count
from fgr_accel.reference._head import UnsupportedHeadError
from fgr_accel.reference._reference import FEWEST_FOR_REFERENCE, Reference, reference_of
from fgr_accel.reference._sample import MOST_IMAGES, Sample, batch_samples
from fgr_accel.training import DCTLowPass, GradientRectifier

LEFT_OUT = "images that are left out"
_SPLIT_KEYS = {"image_column", "label_column", "holdout", "test_domain", "train_domain", "validate_in_domain"}


class ImageTask(ClassificationTask):
    """A timm or transformers model on labelled images, which is tested on corruptions or on unseen domains.

    Args:
        config: The user's settings.
        accelerator: The run's `Accelerator`.
        default_shifts: The corruptions to test on if the config names none, in place of its default.
        whole: Hold nothing out: every image is a test image.
    """

    takes_images = True

    def __init__(
        self, config: Config, accelerator: Any, *, default_shifts: Sequence[str] = (), whole: bool = False
    ) -> None:
        super().__init__(config, accelerator)
        config = self.config
        location = locate(config.data, config.data_root)
        domain_column = config.domain_column or ("domain" if needs_domains(config) else None)
        splits = load_splits(
            location, domain_column=domain_column, whole=whole, **config.model_dump(include=_SPLIT_KEYS)
        )
        self._fill_in_defaults(splits, default_shifts)
        self._corrupted = _open_corrupted(config, splits.classes)
        if config.shifts:
            self.corruptions = "generated" if self._corrupted is None else "official"

        self.source = ModelSource(config, len(splits.classes))
        self.class_match = None
        if self.source.checkpoint is not None:
            self.class_match = _match_classes(splits, self.source.checkpoint, config)
        self.classes, self.preprocessing = splits.classes, self.source.preprocessing()
        check_input_size(self.source.model, self.preprocessing)

        train, validation, test, *unseen = (part.sample(config.max_images) for part in splits.parts())
        self.digests = {"data": _data_digest(splits.classes, splits.parts())}
        if config.checkpoint:
            self.digests["weights"] = weights_digest(self.source.model)
        if self._corrupted is not None:
            parts = (self._corrupted.cell(name, severity) for name in config.shifts for severity in config.severities)
            self.test_digests["corrupted set"] = _data_digest([], parts, sample=2)
        config.model, config.image_size = self.source.name(), self.preprocessing.input_size[-1]
        config.augment = config.augment or _default_augmentation(config.data, self.preprocessing.input_size[-1])

        self.train = Pixels(train, self.preprocessing, config.augment, config.crop_padding)
        self.validation, self.test = Pixels(validation, self.preprocessing), Pixels(test, self.preprocessing)
        self.unseen = {name: Pixels(part, self.preprocessing) for name, part in zip(splits.unseen, unseen, strict=True)}
        self._image_digests = SplitDigests(accelerator)

    def _fill_in_defaults(self, splits: Splits, default_shifts: Sequence[str]) -> None:
        config = self.config
        trained = config.pretrained or config.checkpoint is not None
        if config.freeze_backbone is None:
            config.freeze_backbone = config.checkpoint is not None
        if config.fgr_start is None:
            config.fgr_start = 0 if trained else config.epochs * 4 // 7  # the paper's 200 of 350
        if config.lr is None:
            config.lr = 3e-4 if trained and not config.freeze_backbone else 1e-3
        if config.image_size is None and not trained:
            sample = np.linspace(0, len(splits.train) - 1, 32).astype(int)
            config.image_size = min(statistics.median_low(min(splits.train.open(index).size) for index in sample), 224)
        if "shifts" not in config.model_fields_set:
            config.shifts = [] if splits.unseen else list(default_shifts or config.shifts)

    def describe(self) -> str:
        return f"{super().describe()}\n{self.describe_inputs()}"

    def describe_inputs(self) -> str:
        """The preprocessing and, for a checkpoint, which class is which output."""
        text = "Preprocessing: " + ", ".join(f"{key} {value}" for key, value in self.preprocessing.data_config.items())
        return text if self.class_match is None else f"{text}\n{self.class_match.describe()}"

    def leave_out(self, seen: Array, what: str, *, of_validation: bool) -> None:
        """Take the images with the digests `seen` out of the test sets. `what` is as in `SplitDigests.without`."""

        def without(pixels: Pixels, split: str) -> Pixels:
            images = self._image_digests.without(pixels.images, seen, split, what)
            if images is pixels.images:
                return pixels
            self.digests[LEFT_OUT] = digest(self.digests.get(LEFT_OUT), split, images.rows.tolist())
            return Pixels(images, self.preprocessing)

        clean = self.test
        if of_validation:
            self.validation = without(self.validation, "validation")
        self.test = without(self.test, "test")
        self.unseen = {name: without(pixels, repr(name)) for name, pixels in self.unseen.items()}
        if self.test is not clean and self.corruptions == "official":
            warnings.warn("The official corrupted set still holds changed copies of those test images.", stacklevel=2)

    def prepare_for_training(self) -> None:
        config, model = self.config, self.source.model
        self.leave_out(self.source.seen_images().trained, "the checkpoint was trained on", of_validation=True)
        self._warn_if_domain_was_trained_on()
        methods = [method_info(name) for name in config.method]
        if config.freeze_backbone or any(method.view is not None for method in methods):
            GradientRectifier(model, scope=config.scope).remove()  # it refuses a model whose head it cannot find
        for method in methods:
            self.objective(method, None)
        check_calibrators(self, model)

    def _warn_if_domain_was_trained_on(self) -> None:
        """For a checkpoint without digests, the record of its run may still tell."""
        checkpoint, domain = self.source.checkpoint, self.config.test_domain
        if not domain or checkpoint is None or checkpoint.folder is None or len(checkpoint.digests.trained):
            return
        record = checkpoint.folder.resolve().parent.parent / "run.json"
        if not record.is_file():
            return
        left_out = read_json(record, "run")["settings"].get("test_domain")
        if plain(left_out or "") != plain(domain):
            warnings.warn(
                f"The checkpoint's run left out {left_out or 'no domain'}, so it may have trained on this one.",
                stacklevel=2,
            )

    def start(self, shared: Path) -> None:
        tests = {"test": self.test.images} | {repr(name): pixels.images for name, pixels in self.unseen.items()}
        self._image_digests.warn_of_copies(self.train.images, self.validation.images, tests)

    def release(self) -> None:
        for pixels in (self.train, self.validation, self.test, *self.unseen.values()):
            vars(pixels).pop("cache", None)

    def test_sets(self) -> Iterator[TestSet]:
        yield from super().test_sets()
        config, count = self.config, self.config.shift_images
        clean = self.test if count is None else Pixels(self.test.images.sample(count), self.preprocessing)
        for name in config.shifts:
            for severity in config.severities:
                if self._corrupted is None:
                    yield TestSet(f"{name}/{severity}", clean, (name, severity))
                    continue
                images = self._corrupted.cell(name, severity).sample(count or config.max_images)
                if self.class_match is not None:
                    images.labels = self.class_match.outputs[images.labels]
                yield TestSet(f"{name}/{severity}", Pixels(images, self.preprocessing))

    def training_set(self, method: Method) -> TrainingSet:
        if method.dataset is not None:  # its views are made from the shifted image
            return super().training_set(method)
        return TrainingSet(Unshifted(self.train), self.train.shift)

    def inputs(self, batch: Tensor) -> Tensor:
        return normalise(batch, self.preprocessing)

    def low_pass(self) -> nn.Module:
        """The paper's filter, for this task's training inputs."""
        return DCTLowPass(self.config.quality, self.preprocessing.mean, self.preprocessing.std)

    def new_model(self) -> nn.Module:
        model: Any = self.source.build()
        return model.to(memory_format=torch.channels_last)

    def whole_model(self, trained: nn.Module) -> nn.Module:
        """A plain model on the CPU, with the weights of one that `new_model` made."""
        model = self.source.build()
        model.load_state_dict(trained.state_dict())
        return model

    def save(self, model: nn.Module, calibrators: Mapping[str, Any], scores: Scores, folder: Path) -> None:
        super().save(model, calibrators, scores, folder)
        if not self.config.save_checkpoint:
            return
        trained = np.concatenate([self.source.seen_images().trained, self._image_digests.of(self.train.images)])
        whole = self.whole_model(model)
        save_calibrated(
            whole,
            calibrators[self.config.calibrator],
            folder / "checkpoint",
            labels=self.classes,
            preprocessing=self.preprocessing,
            fitted_on=f"{len(self.validation):,} validation images of {data_name(self.config.data)}",
            evaluation=(scores.predictions["test"], scores.predictions["calibrated"]),
            evaluated_on=self._describe_test_images(),
            digests=ImageDigests(trained=trained, calibrated=self._image_digests.of(self.validation.images)),
            reference=self._reference(model, whole),
        )

    def _reference(self, model: nn.Module, whole: nn.Module) -> Reference | None:
        """Of the validation images, for `whole`. None if they are too few, or if the last layer is not linear."""
        if len(self.validation) < FEWEST_FOR_REFERENCE:
            return None
        rows = np.random.default_rng(0).permutation(len(self.validation))[:MOST_IMAGES].tolist()
        batches = scoring_batches(self, TestSet("validation", self.validation), rows)
        loader = ((normalise(pixels, self.preprocessing), labels) for pixels, labels in batches)
        try:
            return reference_of(whole, Sample.drawn(batch_samples(self.image_model(model), loader, labelled=True)))
        except UnsupportedHeadError:
            return None

    def _describe_test_images(self) -> str:
        config, notes = self.config, ["test split"]
        if copies := self._image_digests.copies(self.test.images, self.train.images, self.validation.images):
            notes.append(f"{copies:,} of its images are copies of training or validation images")
        if config.shifts and config.save_shifted:
            notes.append(f"{self.corruptions} shifts: {', '.join(config.shifts)}")
        return f"{data_name(config.data)} ({'; '.join(notes)})"


def _default_augmentation(data: str, image_size: int) -> Any:
    if data == DIGITS:  # a mirrored digit is another sign
        return "crop"
    return "crop_flip" if image_size <= 64 else "resized_crop"


def _data_digest(classes: list[str], parts: Iterable[Images], sample: int = 32) -> str:
    """A digest of the classes, every label, and a sample of the images."""
    result = hashlib.sha256(repr(classes).encode())
    for part in parts:
        result.update(part.labels.tobytes())
        for index in np.unique(np.linspace(0, len(part) - 1, sample).astype(int)):
            result.update(part.open(index).tobytes())
    return result.hexdigest()


def _open_corrupted(config: Config, classes: list[str]) -> Corrupted | None:
    """The official corrupted set that the config names or that lies in `data_root`, if there is one."""
    if config.corrupted is not None:
        return None if config.corrupted == "generated" else Corrupted(config.corrupted, classes)
    name = BENCHMARKS[config.data].corrupted if config.data in BENCHMARKS else None
    if not name or not config.data_root:
        return None
    if folder := find_folder(config.data_root, name):
        return Corrupted(str(folder), classes)
    if any(Path(config.data_root).glob(f"{name}.tar*")):
        warnings.warn(f"{name} is not unpacked in {config.data_root}, so corruptions are generated.", stacklevel=2)
    return None


def _match_classes(splits: Splits, checkpoint: Checkpoint, config: Config) -> ClassMatch:
    """Number and name the classes of `splits`, in place, as the checkpoint does."""
    outputs = output_count(checkpoint.model) or 0
    try:
        match = match_data(splits.data, checkpoint.labels, outputs, checkpoint.folder_order, {})
    except ValueError as error:
        raise ValueError(
            f"{error} --labels FILE gives the model's class names. To train a new head, give train_fgr.py --model "
            f"local-dir:{config.checkpoint} --pretrained."
        ) from None
    for part in splits.parts():
        part.labels = match.outputs[part.labels]
    named = dict(zip(match.outputs.tolist(), match.names, strict=True))
    splits.classes = checkpoint.labels or [named.get(index, str(index)) for index in range(outputs)]
    return match
