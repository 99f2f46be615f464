"""The interface of a task: the data, the model and the scoring of one kind of problem."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from fgr_accel._core.messages import encodable
from fgr_accel.data._benchmarks import BENCHMARKS
from fgr_accel.data._pipeline import RandomShift
from fgr_accel.experiments._config import Config
from fgr_accel.experiments._methods import Method
from fgr_accel.experiments._objectives import Objective
from fgr_accel.predictions import Predictions

CLEAN, UNSEEN = "clean", "unseen"


class TrainingSet(NamedTuple):
    """Samples of inputs and labels, and the augmentation that is still to be applied to their batches."""

    rows: Any
    shift: RandomShift | None = None


class TestSet(NamedTuple):
    """Samples to score a model on, and the corruption and severity that are still to be applied to them."""

    name: str
    rows: Any
    shift: tuple[str, int] | None = None


@dataclass
class Scores:
    """How one model does on every test set.

    Attributes:
        metrics: What goes into the run's results.json. `metrics["test"]["clean"]["ece"]` is the uncalibrated ECE on
            clean images. `test_after_temperature` and each entry of `post_hoc` have the same form as `test`.
        predictions: The model's `Predictions` by name: "validation", "test", and "calibrated", which is "test" after
            the checkpoint's calibrator. In the last two, a sample's domain is the name of its test set.
    """

    metrics: dict[str, Any]
    predictions: dict[str, Predictions] = field(default_factory=dict)


class Task(ABC):
    """Loads and checks a config's data and model. It writes nothing until `start`.

    Attributes:
        takes_images: Whether it classifies images, and so has checkpoints and diagrams.
        is_regression: Whether its labels are real numbers.
        miniature_model: For a smoke run, the folder of a stand-in model below `data_root`, if timm has none.
        config: The settings, with nothing left to a default.
        classes: The class names, in the order of the model's outputs.
        train: The training set. Like `validation`, `test` and each of `unseen`, it yields inputs and labels, and has
            its labels, domains and groups in `images`.
        unseen: The test sets from other domains, by name.
        digests: Hashes of what the settings only point to and a training depends on, such as the data.
        test_digests: Hashes of what only the scoring depends on.
        preprocessing: The `Preprocessing`, for a task that takes images.
        corruptions: "generated" or "official", or None if it is not tested on corruptions.
        first_head: The `FirstHead` that fine-tuning starts from, under the config's `head_first`.
    """

    takes_images: ClassVar[bool] = False
    is_regression: ClassVar[bool] = False
    miniature_model: ClassVar[str | None] = None

    classes: list[str]
    train: Any
    validation: Any
    test: Any
    unseen: dict[str, Any]
    digests: dict[str, str]
    preprocessing: Any = None
    corruptions: str | None = None
    first_head: Any = None

    def __init__(self, config: Config, accelerator: Any) -> None:
        self.config, self.accelerator = config.model_copy(), accelerator
        self.config.mixed_precision = accelerator.mixed_precision
        self.test_digests: dict[str, str] = {}

    @classmethod
    def title_of(cls, method: Method) -> str:
        """What tables call a method on this task."""
        return method.title

    @property
    def records_macro_f1(self) -> bool:
        benchmark = BENCHMARKS.get(self.config.data)
        return self.config.select == "macro_f1" or (benchmark is not None and benchmark.scored_by_macro_f1)

    def say(self, text: str) -> None:
        """Print on the main process alone."""
        self.accelerator.print(encodable(text))

    def describe(self) -> str:
        """The sizes of the splits, and the classes."""
        parts = [f"{len(self.train)} training, {len(self.validation)} validation and {len(self.test)} test samples"]
        parts += [f"{len(rows)} of the unseen {name!r}" for name, rows in self.unseen.items()]
        if self.corruptions:
            parts.append(f"{self.corruptions} corruptions")
        shown = self.classes if len(self.classes) <= 10 else [*self.classes[:10], "..."]
        return f"{self.config.data}: {'; '.join(parts)}; {len(self.classes)} classes: {', '.join(shown)}"

    def test_sets(self) -> Iterator[TestSet]:
        """Each test set in turn, so that only one need be in memory."""
        yield TestSet(CLEAN, self.test)
        for name, rows in self.unseen.items():
            yield TestSet(f"{UNSEEN}/{name}", rows)

    def training_set(self, method: Method) -> TrainingSet:
        return TrainingSet(self.train if method.dataset is None else method.dataset(self.train))

    def loader_options(self, rows: Any) -> dict[str, Any]:
        """The `DataLoader` arguments that suit `rows` and the device. MPS has no pinned memory."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return {
            "num_workers": 0 if getattr(rows, "in_memory", True) else min(self.config.workers, cores),
            "pin_memory": self.accelerator.device.type not in ("cpu", "mps"),
        }

    def inputs(self, batch: Tensor) -> Tensor:
        """A batch of a validation or test set, as the model takes it."""
        return batch

    def training_inputs(self, batch: Tensor) -> Tensor:
        """A batch of `training_set`, as the model takes it."""
        return self.inputs(batch)

    def image_model(self, model: nn.Module) -> nn.Module:
        """The trained model in a form that takes normalised images, for the calibrators that run it themselves."""
        return model

    def post_hoc_seed(self, seed: int) -> int:
        return seed

    def prepare_for_training(self) -> None:  # noqa: B027
        """Refuse settings that cannot be trained with this model and data."""

    def start(self, shared: Path) -> None:  # noqa: B027
        """Called before the first training. `shared` is a folder for what several runs can use."""

    def release(self) -> None:  # noqa: B027
        """Give back the memory of what is decoded or cached."""

    def save(self, model: nn.Module, calibrators: Mapping[str, Any], scores: Scores, folder: Path) -> None:  # noqa: B027
        """Write the calibrated checkpoint into `folder`, if this task has one. Only the main process calls it."""

    @abstractmethod
    def new_model(self) -> nn.Module:
        """The module to train, drawn from the global generator."""

    @abstractmethod
    def objective(self, method: Method, gamma: float | None) -> Objective: ...

    @abstractmethod
    def validate(self, model: nn.Module) -> dict[str, float]:
        """The metrics that are logged after each epoch."""

    @abstractmethod
    def describe_validation(self, metrics: Mapping[str, float]) -> str:
        """The result of `validate`, for the line that is printed after an epoch."""

    @abstractmethod
    def calibrate(self, model: nn.Module, seed: int) -> dict[str, Any]:
        """Fit, by name, the config's post-hoc methods that are fitted once, on the validation set."""

    @abstractmethod
    def score(self, model: nn.Module, calibrators: Mapping[str, Any], seed: int) -> Scores: ...
