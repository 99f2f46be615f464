"""Refuses settings that are valid alone, but not with this model or data."""

from typing import Any

import numpy as np
import timm.optim
import torch
from torch import nn

from fgr_accel._core.inference import run_model
from fgr_accel.calibrators._registry import CalibratorInfo
from fgr_accel.data import DomainBatchSampler
from fgr_accel.data._pipeline import normalise
from fgr_accel.experiments._config import Config
from fgr_accel.experiments._objectives import PENALTIES
from fgr_accel.experiments._post_hoc_methods import post_hoc_method
from fgr_accel.experiments._task import Task


def calibrators_of(config: Config) -> list[CalibratorInfo]:
    """The records of the checkpoint's calibrator and of those to compare."""
    methods = map(post_hoc_method, dict.fromkeys([config.calibrator, *config.compare]))
    return [method.calibrator for method in methods if method.calibrator is not None]


def needs_domains(config: Config) -> bool:
    return bool(config.penalties()) or any(info.needs_domains for info in calibrators_of(config))


def check_optimizer(config: Config) -> None:
    if not timm.optim.list_optimizers(config.optimizer.lower()):
        raise ValueError(f"timm has no optimizer {config.optimizer!r}. Try adamw, momentum or sgd.")
    if not config.optimizer_args:
        return
    groups = [{"params": [nn.Parameter(torch.zeros(2, 2))]}]
    try:
        timm.optim.create_optimizer_v2(groups, config.optimizer, config.lr or 1e-3, **config.optimizer_args)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{config.optimizer} does not take these --optimizer-args ({error}).") from None


def check_domains(task: Task) -> None:
    config, domains = task.config, task.train.images.domains
    if needs_domains(config) and (domains is None or len(np.unique(domains)) < 2):
        found = "no domains" if domains is None else f"the one domain {str(domains[0])!r}"
        raise ValueError(
            f"A penalty over domains, or a robust calibrator, needs two training domains or more; {config.data} "
            f"has {found}. Check --domain-column."
        )
    if config.penalties():
        sampler = DomainBatchSampler(domains, min(config.batch_size, len(domains)), config.domains_per_batch)
        if sampler.batch_size < 2 * sampler.domains_per_batch:
            raise ValueError("A penalty needs two images or more of each domain in a batch. Raise --batch-size.")
    for name in config.penalties():
        if PENALTIES[name].reads_features and config.freeze_backbone:
            raise ValueError(f"{name} acts on the backbone, which is frozen here. Unfreeze it, or use another penalty.")
    if config.select == "worst_group" and task.validation.images.groups is None:
        raise ValueError(f"{config.data} has no official groups. Give another --select.")


def check_calibrators(task: Task, model: nn.Module) -> None:
    for info in calibrators_of(task.config):
        calibrator = info.create()
        calibrator.check_model(model)
        if not info.needs_labels:
            continue
        calibrator.check_size(len(task.validation), len(task.classes))
        if len(task.validation) < info.min_rows:
            raise ValueError(
                f"{info.name} needs {info.min_rows} validation images, got {len(task.validation)}. Raise --holdout."
            )


def check_input_size(model: nn.Module, preprocessing: Any) -> None:
    try:
        next(run_model(model, [normalise(torch.zeros(2, *preprocessing.input_size), preprocessing)]))
    except (AssertionError, RuntimeError, ValueError) as error:
        raise ValueError(
            f"The model cannot take images of the shape {preprocessing.input_size} ({error}). Set --image-size."
        ) from None
