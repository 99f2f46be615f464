"""The penalties over domains, as the training loop applies them."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor, nn

from fgr_accel._core.models import on_head_input
from fgr_accel.experiments._config import Config
from fgr_accel.experiments._method_info import Method
from fgr_accel.experiments._methods import METHODS
from fgr_accel.losses import CLOvE, DeepCORAL, IRMv1


class PenaltyInfo(NamedTuple):
    """One penalty. Its settings are those of the method of the same name.

    Attributes:
        make: Makes the loss from those settings, and from whether the task is a regression.
        reads_features: Whether it takes the head's input in place of logits and labels.
    """

    make: Callable[[Mapping[str, Any], bool], nn.Module]
    reads_features: bool = False


PENALTIES = {
    "clove": PenaltyInfo(lambda settings, _: CLOvE(classwise=settings["classwise"])),
    "irmv1": PenaltyInfo(lambda _, regression: IRMv1(unbiased=True, regression=regression)),
    "coral": PenaltyInfo(lambda *_: DeepCORAL(), reads_features=True),
}


def penalty_at(config: Config, method: Method, epoch: int) -> str | None:
    """The name of the penalty that applies in this epoch, if any."""
    if method.base is not None and epoch < (config.fgr_start or 0):
        method = METHODS[method.base]
    return method.penalty or config.penalty


class Penalty:
    """The weighted penalty `name`. If it reads features, it does so through a hook that `hooks` removes."""

    def __init__(self, name: str, config: Config, model: nn.Module, hooks: ExitStack, *, regression: bool) -> None:
        settings = METHODS[name].resolved_settings(config.method_args)
        self.weight, self.loss = settings["weight"], PENALTIES[name].make(settings, regression)
        self.features: Tensor | None = None
        if PENALTIES[name].reads_features:
            hooks.enter_context(on_head_input(model, self._keep_features))

    def _keep_features(self, features: Tensor, _: Tensor) -> None:
        self.features = features.flatten(1)

    def __call__(self, logits: Tensor, labels: Tensor, domains: Tensor) -> Tensor:
        inputs = (logits, labels) if self.features is None else (self.features,)
        return self.weight * self.loss(*inputs, domains)
