"""What each training method minimises: its loss, and any penalty over domains."""

import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import timm.data
import timm.loss
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fgr_accel import losses
from fgr_accel._core.models import on_head_input
from fgr_accel._core.plugins import load_plugin
from fgr_accel.training import WeightedSum
from fgr_accel.training._rules import Rule


@dataclass
class Objective:
    """How a batch becomes a loss.

    Attributes:
        loss: Maps logits [N, K] and targets to a scalar.
        mix: Changes a batch's pixels and labels before the model sees them.
        rule: How a rectifier combines its two gradients. None is FGR's projection.
    """

    loss: Callable[[Tensor, Tensor], Tensor]
    mix: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = lambda images, labels: (images, labels)
    rule: Rule | None = None

    @property
    def class_weights(self) -> Tensor | None:
        """The loss's `weight` [K], if it has one as torch's cross-entropy does."""
        weight = getattr(self.loss, "weight", None)
        return weight.detach().cpu() if isinstance(weight, Tensor) and weight.ndim == 1 else None


class Arguments(NamedTuple):
    """What an objective is made from.

    Attributes:
        settings: The method's own settings, with the user's `method_args` over the defaults.
        gamma: The candidate for the dual focal loss's γ that is being trained. It is 0 for other losses.
        class_counts: The number of training images of each class, [K].
    """

    settings: Mapping[str, Any]
    gamma: float
    class_counts: Tensor


MakeObjective = Callable[[Arguments], Objective]


def of_loss(loss: Callable[..., Any]) -> MakeObjective:
    """The objective of a loss class whose arguments are the method's settings."""
    return lambda arguments: Objective(loss(**arguments.settings))


def cross_entropy(_: Arguments) -> Objective:
    return Objective(nn.CrossEntropyLoss())


def weighted_cross_entropy(arguments: Arguments) -> Objective:
    """Without given weights, each class counts the same however many images it has."""
    counts, given = arguments.class_counts, arguments.settings["weights"]
    if given is not None and (len(given) != len(counts) or not min(given)):
        raise ValueError(f"weighted_ce.weights needs a number above 0 for each of the {len(counts)} classes: {given}.")
    weights = 1 / counts.clamp_min(1) if given is None else torch.tensor(given, dtype=torch.float32)
    return Objective(nn.CrossEntropyLoss(weights / weights.mean(), label_smoothing=arguments.settings["smoothing"]))


def dual_focal(arguments: Arguments) -> Objective:
    return Objective(losses.DualFocalLoss(arguments.gamma))


def dual_focal_with(rule: Callable[..., Rule]) -> MakeObjective:
    """The dual focal loss, with a rule whose arguments are the method's settings in place of the projection."""
    return lambda arguments: Objective(losses.DualFocalLoss(arguments.gamma), rule=rule(**arguments.settings))


def without_projection(make: MakeObjective) -> MakeObjective:
    """The same loss, with a rule that leaves its gradient as it is."""
    return lambda arguments: Objective(make(arguments).loss, rule=WeightedSum(0))


def mixup(arguments: Arguments) -> Objective:
    blend = timm.data.Mixup(arguments.settings["alpha"], label_smoothing=0, num_classes=len(arguments.class_counts))

    def mix(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        even = len(images) // 2 * 2  # timm blends each image with the one as far from the batch's other end
        return blend(images[:even].float(), labels[:even])

    return Objective(timm.loss.SoftTargetCrossEntropy(), mix)


def augmix(arguments: Arguments) -> Objective:
    consistency = timm.loss.JsdCrossEntropy(num_splits=3, alpha=arguments.settings["weight"], smoothing=0)
    return Objective(consistency, lambda views, labels: (views.transpose(0, 1).flatten(0, 1), labels))


def mmce(arguments: Arguments) -> Objective:
    weight, penalty = arguments.settings["weight"], losses.MMCEPenalty(weighted=arguments.settings["weighted"])
    return Objective(lambda logits, labels: F.cross_entropy(logits, labels) + weight * penalty(logits, labels))


def maxent(arguments: Arguments) -> Objective:
    return Objective(losses.MaxEntLoss(arguments.class_counts, **arguments.settings))


def of_plugin(name: str, arguments: Arguments) -> Objective:
    """The objective of a user's loss class or function, "module:Name". It is tried on two samples first."""
    found = load_plugin(name)

    def new_loss() -> Any:
        if inspect.isclass(found):
            return found(**arguments.settings)
        return functools.partial(found, **arguments.settings)

    logits = torch.zeros(2, len(arguments.class_counts), requires_grad=True)
    try:
        trial = new_loss()
        value = trial(logits, torch.arange(2))
    except (TypeError, NotImplementedError) as error:
        raise ValueError(
            f"{name} must be a loss class or a function of logits [N, K] and labels [N] ({error}). Give any other "
            "arguments in --method-args."
        ) from None
    if not isinstance(value, Tensor) or value.ndim or not value.requires_grad:
        raise ValueError(
            f"{name} must return one number, as a tensor that has a gradient. Take the mean over the batch."
        )
    if isinstance(trial, nn.Module) and any(parameter.requires_grad for parameter in trial.parameters()):
        raise ValueError(f"{name} has parameters, which the recipe would not train. Copy recipes/accelerate_loop.py.")
    return Objective(new_loss())  # the trial may have changed the other instance's state


class PenaltyInfo(NamedTuple):
    """One penalty. Its settings are those of the method of the same name.

    Attributes:
        make: Makes the loss from those settings, and from whether the task is a regression.
        reads_features: Whether it takes the head's input in place of logits and labels.
    """

    make: Callable[[Mapping[str, Any], bool], nn.Module]
    reads_features: bool = False


PENALTIES = {
    "clove": PenaltyInfo(lambda settings, _: losses.CLOvE(classwise=settings["classwise"])),
    "irmv1": PenaltyInfo(lambda _, regression: losses.IRMv1(unbiased=True, regression=regression)),
    "coral": PenaltyInfo(lambda *_: losses.DeepCORAL(), reads_features=True),
}


class Penalty:
    """The weighted penalty `name`. If it reads features, it does so through a hook that `hooks` removes."""

    def __init__(
        self, name: str, settings: Mapping[str, Any], model: nn.Module, hooks: ExitStack, *, regression: bool
    ) -> None:
        self.weight, self.loss = settings["weight"], PENALTIES[name].make(settings, regression)
        self.features: Tensor | None = None
        if PENALTIES[name].reads_features:
            hooks.enter_context(on_head_input(model, self._keep_features))

    def _keep_features(self, features: Tensor, _: Tensor) -> None:
        self.features = features.flatten(1)

    def __call__(self, logits: Tensor, labels: Tensor, domains: Tensor) -> Tensor:
        inputs = (logits, labels) if self.features is None else (self.features,)
        return self.weight * self.loss(*inputs, domains)
