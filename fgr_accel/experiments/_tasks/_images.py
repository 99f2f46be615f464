"""Image classification."""

import hashlib
import statistics
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, Dataset

from fgr_accel._core.arrays import Array
from fgr_accel._core.classes import ClassMatch, spelling_key
from fgr_accel._core.files import read_json
from fgr_accel._core.limits import MOST_IMAGES
from fgr_accel._core.models import weights_digest
from fgr_accel.data._benchmarks import BENCHMARKS
from fgr_accel.data._catalogue import find_folder, locate
from fgr_accel.data._corrupted import Corrupted
from fgr_accel.data._images import Images, draw_share
from fgr_accel.data._labelled import match_data
from fgr_accel.data._pipeline import Pixels, Unshifted, normalise
from fgr_accel.data._splits import Splits, load_splits
from fgr_accel.data._tables import DIGITS, data_name
from fgr_accel.experiments._checks import check_calibrators, check_input_size, needs_domains
from fgr_accel.experiments._config import Config
from fgr_accel.experiments._first_head import FirstHead, has_linear_head
from fgr_accel.experiments._identity import changed_settings, digest
from fgr_accel.experiments._leaks import TRAINING, hashes_of, usable_images
from fgr_accel.experiments._methods import Method, method_info
from fgr_accel.experiments._model import ModelSource
from fgr_accel.experiments._task import UNSEEN, Scores, TestSet, TrainingSet
from fgr_accel.experiments._tasks._classification import ClassificationTask
from fgr_accel.hub import Checkpoint, ImageDigests
from fgr_accel.hub._assumptions import check_assumptions
from fgr_accel.hub._model_libraries import output_count
from fgr_accel.reference._reference import GOOD_COUNT
from fgr_accel.training import DCTLowPass, GradientRectifier
from fgr_accel.training._perturbation import default_kinds
from fgr_accel.workflow import calibrate

_READING_KEYS = {"image_column", "label_column", "encoding"}
_SPLIT_KEYS = {"holdout", "test_domain", "train_domain", "validate_in_domain"}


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
        options = config.model_dump(include=_READING_KEYS | _SPLIT_KEYS)
        splits = load_splits(location, domain_column=domain_column, whole=whole, **options)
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
        self._choose_fine_tuning()

        train, validation, test, *unseen = (part.sample(config.max_images) for part in splits.parts())
        self.digests = {"data": _data_digest(splits.classes, splits.parts())}
        self._notes = [] if self.class_match is None else [self.class_match.describe()]
        if config.checkpoint:
            self._notes += check_assumptions(self.source.model, self.preprocessing, validation)
            self.digests["weights"] = weights_digest(self.source.model)
        if self._corrupted is not None:
            parts = (self._corrupted.cell(name, severity) for name in config.shifts for severity in config.severities)
            self.test_digests["corrupted set"] = _data_digest([], parts, sample=2)
        config.model, config.image_size = self.source.name(), self.preprocessing.input_size[-1]
        if "kinds" not in config.model_fields_set:
            config.kinds = list(default_kinds(min(self.preprocessing.input_size[1:])))
        config.augment = config.augment or _default_augmentation(config.data, self.preprocessing.input_size[-1])

        self.train = Pixels(train, self.preprocessing, config.augment, config.crop_padding)
        self.validation, self.test = Pixels(validation, self.preprocessing), Pixels(test, self.preprocessing)
        self.unseen = {name: Pixels(part, self.preprocessing) for name, part in zip(splits.unseen, unseen, strict=True)}
        self._hashes: dict[str, Array] = {}
        self._whole, self._all_test = whole, splits.test
        self._corrupted_rows: Array | None = None  # a mask of those to score, if the model has seen some

    def _fill_in_defaults(self, splits: Splits, default_shifts: Sequence[str]) -> None:
        config = self.config
        trained = config.pretrained or config.checkpoint is not None
        if config.freeze_backbone is None:
            config.freeze_backbone = config.checkpoint is not None
        if config.fgr_start is None:
            config.fgr_start = 0 if trained else config.epochs * 4 // 7  # the paper's 200 of 350
        if config.image_size is None and not trained:
            sample = np.linspace(0, len(splits.train) - 1, 32).astype(int)
            config.image_size = min(statistics.median_low(min(splits.train.open(index).size) for index in sample), 224)
        if "shifts" not in config.model_fields_set:
            config.shifts = [] if splits.unseen else list(default_shifts or config.shifts)

    def _choose_fine_tuning(self) -> None:
        """Under `head_first`, the learning rate is left open until that head is fitted."""
        config, given = self.config, set(self.config.model_fields_set)
        can_fit_head = config.pretrained and not config.freeze_backbone and has_linear_head(self.source.model)
        if "head_first" not in given:
            config.head_first = can_fit_head
        elif config.head_first and not can_fit_head:
            raise ValueError("head_first is for all layers of a pretrained model with a linear head. Turn it off.")
        defaults: dict[str, Any]
        if config.head_first:
            defaults = {"head_lr_scale": 1.0, "batch_size": 32}
        elif config.lr is not None:
            defaults = {}
        elif config.freeze_backbone or not (config.pretrained or config.checkpoint):
            config.lr, defaults = 1e-3, {}
        elif self.source.is_transformer():  # it forgets all that it knows at a convolutional network's rate
            config.lr, defaults = 2e-5, {"head_lr_scale": 50.0}
        else:
            config.lr, defaults = 3e-4, {}
        for key in defaults.keys() - given:
            setattr(config, key, defaults[key])

    def describe(self) -> str:
        return f"{super().describe()}\n{self.describe_inputs()}"

    def describe_inputs(self) -> str:
        """The preprocessing and, for a checkpoint, which class is which output."""
        text = "Preprocessing: " + ", ".join(f"{key} {value}" for key, value in self.preprocessing.data_config.items())
        return "\n".join([text, *self._notes])

    def leave_out(self, seen: ImageDigests, *, unused: Collection[str] = ()) -> None:
        """Take copies, and the images that the starting model has `seen`, out of all splits but the `unused` ones."""
        tests_before = len(self.test)
        self._heed_name_of_training_data("validation" not in unused)
        was_halved = len(self.test) < tests_before
        splits = {TRAINING: self.train, "validation": self.validation, "test": self.test}
        splits |= {f"{UNSEEN}/{name}": pixels for name, pixels in self.unseen.items()}
        names, is_official = [name for name in splits if name not in unused], self.corruptions == "official"
        # These splits stay whole, and their copies leave the training split. Where the data has every image twice, a
        # drawn split would else be nearly empty; and an official corrupted set holds all the test images.
        whole = [name for name in names if name != TRAINING and (is_official or self._is_drawn(splits[name]))]
        order = dict.fromkeys([*reversed(whole), *names])
        hashes = {name: hashes_of(splits[name].images, self.accelerator) for name in order}
        masks = usable_images(hashes, seen, self.say)
        for name, mask in masks.items():
            self._hashes[name], splits[name].images = hashes[name][mask], splits[name].images.subset(mask)
        if left_out := {name: np.flatnonzero(~mask).tolist() for name, mask in masks.items() if not mask.all()}:
            self.digests["choice of images"] = digest(left_out)
        if is_official and (was_halved or np.isin(hashes["test"], [*seen.trained, *seen.calibrated]).any()):
            self._corrupted_rows = np.isin(self._all_test.rows, self.test.images.rows)
            self._official(self.config.shifts[0], self.config.severities[0])  # it may refuse

    def _heed_name_of_training_data(self, uses_validation: bool) -> None:
        """A checkpoint without hashes may still name its training data. Then no split may be drawn from that."""
        checkpoint, config, name = self.source.checkpoint, self.config, data_name(self.config.data)
        if checkpoint is None or len(checkpoint.digests.trained) or self._whole:
            return
        if checkpoint.folder and (record := checkpoint.folder.resolve().parent.parent / "run.json").is_file():
            stored, keys = read_json(record, "run")["settings"], {"holdout", "test_domain", "train_domain"}
            now = config.model_dump(include=keys)
            changed = [
                key
                for key, old in changed_settings(stored, now).items()
                if spelling_key(f"{old}") != spelling_key(f"{now[key]}")
            ]
            if changed and data_name(stored["data"]) == name:
                raise ValueError(
                    f"The checkpoint's run split {name} by another --{changed[0].replace('_', '-')}, so it may have "
                    f"trained on the images that are held out now. Give the one in {record}, or other data."
                )
        elif config.trained_on_data or str(checkpoint.training_data).lower() == name.lower():
            if self._is_drawn(self.test):
                raise ValueError(
                    f"{name} holds the checkpoint's training images, so none of them can be held out. "
                    "Add a test split of new images, or give other data."
                )
            if uses_validation and self._is_drawn(self.validation):
                half = draw_share(self.test.images.labels, 0.5)
                self.validation.images, self.test.images = map(self.test.images.subset, (half, ~half))
                self.say(f"The checkpoint was trained on {name}, so half of the test split serves for validation.")

    def _is_drawn(self, split: Pixels) -> bool:
        """Whether the split was taken out of the data's training split."""
        return split is not self.train and split.images.table is self.train.images.table

    def prepare_for_training(self) -> None:
        config, model = self.config, self.source.model
        self.leave_out(ImageDigests(self.source.seen_images().trained))
        methods = [method_info(name) for name in config.method]
        if config.freeze_backbone or any(method.view is not None for method in methods):
            GradientRectifier(model, scope=config.scope).remove()  # it refuses a model whose head it cannot find
        for method in methods:
            self.objective(method, None)
        check_calibrators(self, model)
        if config.head_first:
            self.first_head = FirstHead(self)
            config.lr = config.lr or self.first_head.learning_rate
            self._notes.append(
                f"Fine-tuning the pretrained {config.model}: a head on its frozen backbone gets "
                f"{self.first_head.accuracy:.1%} of the validation images right. All layers go on from there at "
                f"--lr {config.lr:g}, with frozen batch statistics."
            )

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
                else:
                    yield TestSet(f"{name}/{severity}", Pixels(self._official(name, severity), self.preprocessing))

    def _official(self, name: str, severity: int) -> Images:
        """One official corrupted set, without the changed copies of any test images that the model has seen."""
        assert self._corrupted is not None
        images = self._corrupted.cell(name, severity)
        if self.class_match is not None:
            images.labels = self.class_match.outputs[images.labels]
        if self._corrupted_rows is not None:
            if not np.array_equal(images.labels, self._all_test.labels):
                raise ValueError(
                    "The checkpoint has seen some of the test images, and their copies in the official corrupted set "
                    "cannot be found, as it is in another order. Give --corrupted generated."
                )
            images = images.subset(self._corrupted_rows)
        return images.sample(self.config.shift_images or self.config.max_images)

    def training_set(self, method: Method) -> TrainingSet:
        if method.dataset is not None:  # its augmentations are made from the shifted image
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
        config, calibrator = self.config, calibrators[self.config.calibrator]
        checkpoint = Checkpoint(self.whole_model(model).to(self.accelerator.device), self.preprocessing, self.classes)
        missing = max(GOOD_COUNT - len(self.validation), 0)
        from_test = np.random.default_rng(0).permutation(len(self.test))[:missing]
        parts = self.validation.images.sample(MOST_IMAGES), self.test.images.subset(from_test)
        images: Any = ConcatDataset([_Pairs(part, self.preprocessing.channels) for part in parts])

        shifts = f"; {self.corruptions} shifts: {', '.join(config.shifts)}" if config.shifts else ""
        calibrated = calibrate(
            checkpoint,
            images,
            method=calibrator,
            evaluation=(scores.predictions["test"], scores.predictions["calibrated"]),
            evaluated_on=f"{data_name(config.data)} (test split{shifts if config.save_shifted else ''})",
        )
        if not calibrator.needs_labels:  # with it alone, `calibrate` reads no labels and so makes no reference
            calibrated.reference = calibrate(checkpoint, images, method=calibrators["temperature"]).reference
        trained = np.concatenate([self.source.seen_images().trained, self._hashes[TRAINING]])
        referenced = self._hashes["test"][from_test if calibrated.reference else []]
        calibrated.digests = ImageDigests(trained, self._hashes["validation"], referenced)
        calibrated._describe(fitted_on=f"{len(self.validation):,} validation images of {data_name(config.data)}")
        calibrated.save(folder)


class _Pairs(Dataset[tuple[Any, int]]):
    """Decoded images and their labels, as `calibrate` takes them."""

    def __init__(self, images: Images, channels: int) -> None:
        self.images, self.channels = images, channels

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.images.open(index, self.channels), int(self.images.labels[index])


def _default_augmentation(data: str, image_size: int) -> Any:
    if data == DIGITS:  # a mirrored digit is another sign
        return "crop"
    return "crop_flip" if image_size <= 64 else "resized_crop"


def _data_digest(classes: list[str], parts: Iterable[Images], sample: int = 32) -> str:
    """A hash of the classes, every label, and a sample of the images."""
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
    if not (name and config.data_root and config.shifts):
        return None
    if folder := find_folder(config.data_root, name):
        return Corrupted(str(folder), classes)
    if any(Path(config.data_root).glob(f"{name}.tar*")):
        raise ValueError(f"{name} is not unpacked in {config.data_root}. Unpack it, or give --corrupted generated.")
    return None


def _match_classes(splits: Splits, checkpoint: Checkpoint, config: Config) -> ClassMatch:
    """Number and name the classes of `splits`, in place, as the checkpoint does."""
    outputs = output_count(checkpoint.model) or 0
    try:
        match = match_data(splits.data, checkpoint.labels, outputs, checkpoint.folder_order, {})
    except ValueError as error:
        raise ValueError(
            f"{error} --labels FILE gives the model's class names. To train a new head, give train_fgr.py --model "
            f"{config.checkpoint} --pretrained."
        ) from None
    for part in splits.parts():
        part.labels = match.outputs[part.labels]
    named = dict(zip(match.outputs.tolist(), match.names, strict=True))
    splits.classes = checkpoint.labels or [named.get(index, str(index)) for index in range(outputs)]
    return match
