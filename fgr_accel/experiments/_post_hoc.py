"""Fits post-hoc methods for one trained model."""

import functools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fgr_accel._core.classes import trusting_labels
from fgr_accel._core.inference import Outputs, run_model
from fgr_accel._core.models import on_head_input
from fgr_accel.calibrators import Calibrator, TemperatureScaling
from fgr_accel.calibrators._on_images import NothingToFitError
from fgr_accel.calibrators._registry import CalibratorInfo
from fgr_accel.calibrators._validation import fit_on
from fgr_accel.data._pipeline import Pixels, normalise
from fgr_accel.experiments._batches import predict, scoring_batches
from fgr_accel.experiments._post_hoc_methods import cpcs, importance_weights, post_hoc_method, transcal
from fgr_accel.experiments._task import Task, TestSet

_UNLABELLED_IMAGES = 2048  # of each set, for the methods that look at it without its labels
Batches = Iterator[tuple[Tensor, Tensor]]


class Fitter:
    """Gives each post-hoc method the data that it needs. Every process fits on all rows, so all get the same result."""

    def __init__(self, task: Task, model: nn.Module, seed: int) -> None:
        self.task, self.model, self.seed = task, model, task.post_hoc_seed(seed)
        self._image_model = task.image_model(model)
        self._validation_set = TestSet("validation", task.validation)
        self._weights: dict[str, Tensor] = {}

    @functools.cached_property
    def validation(self) -> Any:
        """The model's `Predictions` on the validation set."""
        return predict(self.task, self.model, self._validation_set)

    def fit(self, info: CalibratorInfo) -> Calibrator:
        """Fit a calibrator on the validation set."""
        if info.needs_images:
            return self._fit_on_images(info, self._shuffled(self._validation_set))
        return fit_on(self._create(info), self.validation)

    def fit_all(self, names: Iterable[str]) -> dict[str, Calibrator]:
        """Fit those of the named post-hoc methods that are not fitted anew for each test set."""
        methods = {name: post_hoc_method(name) for name in names}
        return {
            name: self.fit(method.calibrator)
            for name, method in methods.items()
            if method.calibrator is not None and not method.for_each_test_set
        }

    def fit_for_test_set(self, name: str, test_set: TestSet, predictions: Any) -> Calibrator | None:
        """Fit a method for one test set, given the model's `Predictions` on it. None if there is nothing to fit."""
        if (info := post_hoc_method(name).calibrator) is not None:
            batches = ((images,) for images, _ in self._shuffled(test_set, _UNLABELLED_IMAGES))
            try:
                return self._fit_on_images(info, batches)
            except NothingToFitError as error:
                warnings.warn(f"{info.title} leaves {test_set.name} uncalibrated. {error}", stacklevel=2)
                return None
        # The run's own temperature has given any warnings, and has checked the classes.
        with warnings.catch_warnings(action="ignore", category=UserWarning), trusting_labels():
            calibrator: Any = fit_on(TemperatureScaling(), predictions if name == "oracle" else self.validation)
        if name == "oracle":
            return calibrator
        logits, labels, weights = self.validation.logits, self.validation.labels, self._importance_weights(test_set)
        if name == "cpcs":
            temperature = cpcs(logits, labels, weights)
        else:
            confidence = float(calibrator.predict_proba(logits).amax(1).mean())
            temperature = transcal(predictions.logits, logits, labels, weights, confidence)
        calibrator.set_fitted({"inverse_temperature": 1 / temperature}, logits.shape[1])
        return calibrator

    def _importance_weights(self, test_set: TestSet) -> Tensor:
        """For each validation image, how much likelier it is in the test set than in the training set: [N]."""
        if test_set.name not in self._weights:
            train, validation = self._source_features
            target = self._features(self._shuffled(test_set, _UNLABELLED_IMAGES))
            self._weights[test_set.name] = importance_weights(train, target, validation)
        return self._weights[test_set.name]

    def _create(self, info: CalibratorInfo) -> Any:
        preprocessing = self.task.preprocessing
        if preprocessing is None:
            return info.create(seed=self.seed)
        return info.create(mean=preprocessing.mean, std=preprocessing.std, seed=self.seed)

    def _fit_on_images(self, info: CalibratorInfo, batches: Iterable[Any]) -> Calibrator:
        calibrator = self._create(info).fit(self._image_model, batches, progress=False)
        calibrator.weights_digest = None  # on cached features, the model that it saw holds the head alone
        return calibrator

    @functools.cached_property
    def _source_features(self) -> tuple[Tensor, Tensor]:
        train = Pixels(self.task.train.images.sample(_UNLABELLED_IMAGES), self.task.preprocessing)
        in_order = self._normalised(self._validation_set, list(range(len(self.task.validation))))
        return self._features(self._shuffled(TestSet("train", train))), self._features(in_order)

    def _features(self, batches: Batches) -> Tensor:
        """The head's inputs, [N, D]."""
        seen: list[Tensor] = []
        with on_head_input(self._image_model, lambda features, _: seen.append(features.flatten(1).float().cpu())):
            Outputs.joined(run_model(self._image_model, batches))
        return torch.cat(seen)

    def _shuffled(self, test_set: TestSet, count: int | None = None) -> Batches:
        order = torch.randperm(len(test_set.rows), generator=torch.Generator().manual_seed(self.seed))
        return self._normalised(test_set, order[:count].tolist())

    def _normalised(self, test_set: TestSet, order: list[int]) -> Batches:
        for pixels, labels in scoring_batches(self.task, test_set, order):
            yield normalise(pixels, self.task.preprocessing), labels
