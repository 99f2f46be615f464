"""The training loop, sweeps and result tables behind the recipes and the demo."""

from fgr_accel.experiments._config import Config
from fgr_accel.experiments._evaluate import evaluate_checkpoint
from fgr_accel.experiments._experiment import run_experiment
from fgr_accel.experiments._flags import parse_config
from fgr_accel.experiments._sweeps._command import reproduce

__all__ = ["Config", "evaluate_checkpoint", "parse_config", "reproduce", "run_experiment"]
