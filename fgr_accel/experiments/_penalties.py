"""A penalty over domains in the recipes' loop."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from fgr_accel._core.models import on_head_input
from fgr_accel.experiments._config import Config
from fgr_accel.experiments._methods import METHODS
from fgr_accel.losses import CLOvE, DeepCORAL, IRMv1


def penalty_at(config: Config, method: str, epoch: int) -> str | None:
    entry = METHODS[method]
    if entry.base is not None and entry.penalty is not None and epoch < (config.fgr_start or 0):
        entry = METHODS[entry.base]
    return entry.penalty or config.penalty


class Penalty:
    """The weighted penalty `name`. DeepCORAL reads the head's input through a hook that `hooks` removes."""

    def __init__(
        self, name: str, given: Mapping[str, Mapping[str, Any]], model: nn.Module, regression: bool, hooks: ExitStack
    ) -> None:
        settings = {**METHODS[name].settings, **given.get(name, {})}
        self.weight = settings.pop("weight")
        self.features: Tensor | None = None
        if name == "clove":
            self.loss: nn.Module = CLOvE(**settings)
        elif name == "irmv1":
            self.loss = IRMv1(unbiased=True, regression=regression)
        else:
            self.loss = DeepCORAL()
            hooks.enter_context(on_head_input(model, self._keep))

    def _keep(self, features: Tensor, _: Tensor) -> None:
        self.features = features.flatten(1)

    def __call__(self, logits: Tensor, labels: Tensor, domains: Tensor) -> Tensor:
        inputs = (logits, labels) if self.features is None else (self.features,)
        return self.weight * self.loss(*inputs, domains)
