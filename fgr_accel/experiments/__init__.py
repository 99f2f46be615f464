"""The stages of the training recipe, and the commands behind the other recipes."""

import importlib
from typing import TYPE_CHECKING, Any

from fgr_accel.experiments._config import Config
from fgr_accel.experiments._flags import parse_config

if TYPE_CHECKING:
    from fgr_accel.experiments._experiment import Experiment, run_experiment
    from fgr_accel.experiments._score_checkpoint import evaluate_checkpoint
    from fgr_accel.experiments._sweeps._command import reproduce

__all__ = ["Config", "Experiment", "evaluate_checkpoint", "parse_config", "reproduce", "run_experiment"]
_MODULES = {
    "Experiment": "_experiment",
    "run_experiment": "_experiment",
    "evaluate_checkpoint": "_score_checkpoint",
    "reproduce": "_sweeps._command",
}


def __getattr__(name: str) -> Any:
    """All but the settings load on first use, so that `--help` imports no torch."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
