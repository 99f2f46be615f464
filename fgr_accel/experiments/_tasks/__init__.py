"""The kinds of problem that the recipes train on, and the choice among them."""

from typing import Any

from accelerate import Accelerator

from fgr_accel.experiments._config import Config
from fgr_accel.experiments._task import Task
from fgr_accel.experiments._tasks._cached_features import CachedFeatureTask
from fgr_accel.experiments._tasks._images import ImageTask as ImageTask
from fgr_accel.experiments._tasks._wilds import RegressionTask, TextTask

_BY_DATA: dict[str, type[Task]] = {"civilcomments": TextTask, "poverty": RegressionTask}


def task_class(data: str, cache_features: bool = False) -> type[Task]:
    """The kind of task for these values of a config."""
    return _BY_DATA.get(data, CachedFeatureTask if cache_features else ImageTask)


def new_accelerator(config: Config) -> Any:
    accelerator = Accelerator(mixed_precision=config.mixed_precision, gradient_accumulation_steps=config.accumulation)
    engine = accelerator.distributed_type.value
    if engine in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
        raise ValueError(f"The recipes do not support {engine}. Use recipes/launch/ddp.yaml.")
    return accelerator
