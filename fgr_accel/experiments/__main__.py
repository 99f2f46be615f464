"""The training recipe, for an install without the repository: accelerate launch -m fgr_accel.experiments --data DATA"""

import sys

from fgr_accel._core.messages import run_command
from fgr_accel.experiments import parse_config, run_experiment

if __name__ == "__main__":
    sys.exit(run_command(lambda: run_experiment(parse_config(description=__doc__))))
