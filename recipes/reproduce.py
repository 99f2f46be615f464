"""Rerun a table of a paper, and print our results beside the published ones.

  python recipes/reproduce.py cifar10 --scale smoke                       seconds, on made-up data
  python recipes/reproduce.py cifar10 --scale small                       a small network, on a CPU
  python recipes/reproduce.py cifar10 --scale paper --data-root data/ --gpus 0 1 2 3

Run the same command again to resume. In a Slurm array, each task takes its share by itself.
"""

import sys
import warnings
from pathlib import Path

from fgr_accel.experiments import reproduce

if __name__ == "__main__":
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        reproduce(Path(__file__).parent / "configs", description=__doc__)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
