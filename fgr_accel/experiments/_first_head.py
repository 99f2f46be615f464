"""Careful fine-tuning: a head that is fitted first on the frozen backbone (arXiv 2202.10054), and what follows from it.

The head's accuracy says how much the backbone has to learn, and so sets the learning rate. It is also a floor: a
fine-tuned model that is less accurate on the validation images is moved back towards it (arXiv 2109.01903).
"""

import statistics
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast_object_list
from torch import Tensor, nn
from torch.nn import functional as F

from fgr_accel._core.models import last_layers
from fgr_accel.data._pipeline import Pixels
from fgr_accel.experiments._batches import predict, run_on
from fgr_accel.experiments._scoring import summarise
from fgr_accel.experiments._state import copy_weights
from fgr_accel.experiments._task import Task, TestSet

_MOST_IMAGES = 10_000
_RIDGE = 30.0  # against the summed loss, on features whose mean variance is 1
# The learning rate as a share of the weights' usual size. It rises between these two errors of the head, which are
# shares of the error of always naming the most common class.
_ERRORS, _RELATIVE_RATES = (0.05, 0.2), (6e-4, 3e-3)
_SHARES_TO_KEEP = (1.0, 0.9, 0.8, 0.65, 0.5, 0.25)


def has_linear_head(model: nn.Module) -> bool:
    layers = last_layers(model)
    return bool(layers) and all(layer.bias is not None and layer.weight.shape[2:].numel() == 1 for layer in layers)


class FirstHead:
    """A task's pretrained model under a logistic regression on its features. Every process must make one.

    Attributes:
        accuracy: The head's, on the validation images.
        learning_rate: The rate that suits this model and data, for an optimizer like Adam.
    """

    def __init__(self, task: Task) -> None:
        self._task, device = task, task.accelerator.device
        with torch.random.fork_rng(devices=[]):  # some models have more new layers than their last
            torch.default_generator.manual_seed(0)
            model = task.new_model()
        self._weights = copy_weights(model)
        images = task.train.images.sample(_MOST_IMAGES)
        self._labels = torch.from_numpy(images.labels)
        with task.accelerator.autocast():
            training_set = TestSet("training", Pixels(images, task.preprocessing))
            self._features = run_on(task, model.to(device), training_set, record=lambda: _head_inputs(model)).recorded
        self.start(model, None)
        with task.accelerator.autocast():
            self.accuracy = self._score(model, None, "accuracy")
        prevalence = np.bincount(images.labels).max() / len(images)
        size = statistics.median(float(w.detach().square().mean().sqrt()) for w in model.parameters() if w.ndim > 1)
        rate = size * np.interp((1 - self.accuracy) / (1 - prevalence), _ERRORS, _RELATIVE_RATES)
        # With one digit, a resumed run on other hardware is unlikely to arrive at another rate.
        self.learning_rate = float(f"{rate:.0e}")

    def start(self, model: nn.Module, class_weights: Tensor | None) -> None:
        """Give `model` the pretrained weights and the fitted head."""
        model.load_state_dict(self._weights)
        for index, layer in enumerate(last_layers(model)):
            features = self._features[str(index)].to(layer.weight.device)
            weight, bias = fit_head(features, self._labels, len(layer.weight), class_weights)
            layer.load_state_dict({"weight": weight.view_as(layer.weight), "bias": bias})

    def hold_floor(self, model: nn.Module, class_weights: Tensor | None, validation: Mapping[str, float]) -> float:
        """Move a fine-tuned `model` back towards the first head until it is no worse on the validation images.

        The measure is the accuracy, weighted as the loss is, or the worst group or macro F1 if those choose the epoch.

        Args:
            model: It is changed in place.
            class_weights: Those of its loss, if any.
            validation: Its metrics on the validation images.

        Returns:
            The share of the change in its weights that is kept. It is 1 if the model was no worse.
        """
        select = self._task.config.select
        metric = select if select in ("worst_group", "macro_f1") else "accuracy"
        if class_weights is None and metric == "accuracy" and validation["accuracy"] >= self.accuracy:
            return 1.0
        tuned = copy_weights(model)
        self.start(model, class_weights)
        first, floor = copy_weights(model), self._score(model, class_weights, metric)
        for share in _SHARES_TO_KEEP:
            blend = {key: first[key].lerp(value, share) for key, value in tuned.items() if value.is_floating_point()}
            model.load_state_dict(tuned | blend)
            if self._score(model, class_weights, metric) >= floor:
                return share
        model.load_state_dict(first)
        return 0.0

    def _score(self, model: nn.Module, class_weights: Tensor | None, metric: str) -> float:
        validation = self._task.validation
        predictions = predict(self._task, model, TestSet("validation", validation))
        if metric != "accuracy":
            score = summarise(predictions, validation.images.groups, macro_f1=True)[metric]
        else:
            weights = None if class_weights is None else class_weights[predictions.labels]
            score = float(np.average(predictions.logits.argmax(1) == predictions.labels, weights=weights))
        return broadcast_object_list([score])[0]  # every process must take the same decision from it


def fit_head(features: Tensor, labels: Tensor, classes: int, class_weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """The weight [K, D] and bias [K] of a ridge logistic regression on `features` [N, D], whatever their scale."""
    centre = features.mean(0)
    scale = (features - centre).square().mean().sqrt().clamp_min(1e-12)
    inputs, labels = (features - centre) / scale, labels.to(features.device)
    class_weights = None if class_weights is None else class_weights.to(features)
    weight = features.new_zeros(classes, features.shape[1], requires_grad=True)
    bias = features.new_zeros(classes, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        # The slight penalty on the bias keeps it finite for a class that has no image.
        penalty = (_RIDGE * weight.square().sum() + 0.01 * bias.square().sum()) / (2 * len(labels))
        value = F.cross_entropy(F.linear(inputs, weight, bias), labels, class_weights) + penalty
        value.backward()
        return value

    optimizer.step(loss)
    unscaled = weight.detach() / scale
    return unscaled, bias.detach() - unscaled @ centre


@contextmanager
def _head_inputs(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Record the input [N, D] of each of the head's last layers, as the mean over any positions."""
    seen: dict[str, Tensor] = {}
    layers = last_layers(model)

    def keep(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        features = inputs[0].movedim(1, -1) if isinstance(layer, nn.Conv2d) else inputs[0]
        seen[str(layers.index(layer))] = features.reshape(len(features), -1, features.shape[-1]).mean(1)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(keep))
        yield seen
