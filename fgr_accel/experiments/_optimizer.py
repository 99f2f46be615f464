"""A training's optimizer and its learning rate."""

import math
from typing import Any

import timm.optim

from fgr_accel._core.models import find_head
from fgr_accel.experiments._config import Config


def create_optimizer(model: Any, config: Config) -> Any:
    groups = parameter_groups(model, config)
    return timm.optim.create_optimizer_v2(groups, config.optimizer, config.lr, **config.optimizer_args)


def parameter_groups(model: Any, config: Config) -> list[dict[str, Any]]:
    """timm's groups for weight decay. A new head on trained weights has further to go, so it learns faster."""
    new_head = set()
    if config.pretrained and not config.freeze_backbone:
        new_head = {parameter for part in find_head(model) for parameter in part.parameters()}
    exempt: set[str] = getattr(model, "no_weight_decay", set)()
    groups = []
    for group in timm.optim.param_groups_weight_decay(model, config.weight_decay, no_weight_decay_list=exempt):
        if config.decay_all:
            group["weight_decay"] = config.weight_decay
        backbone = [parameter for parameter in group["params"] if parameter not in new_head]
        head = [parameter for parameter in group["params"] if parameter in new_head]
        for parameters, scale in ((backbone, 1), (head, config.head_lr_scale)):
            if parameters:
                groups.append(group | {"params": parameters, "lr_scale": scale})
    return groups


def learning_rate(config: Config, epochs_done: float) -> float:
    warmup = min(epochs_done / config.warmup_epochs, 1) if config.warmup_epochs else 1
    if config.milestones:
        decay = 0.1 ** sum(epochs_done >= milestone for milestone in config.milestones)
    elif config.lr_decay:
        decay = config.lr_decay ** int(epochs_done)
    else:
        decay = (1 + math.cos(math.pi * epochs_done / config.epochs)) / 2
    return (config.lr or 0) * warmup * decay
