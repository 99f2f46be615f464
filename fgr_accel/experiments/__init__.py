"""The training loop and result tables behind the recipes and the demo."""

from fgr_accel.experiments._config import Config, parse_config
from fgr_accel.experiments._experiment import run_experiment

__all__ = ["Config", "parse_config", "run_experiment"]
