"""The training recipe, for an install without the repository: python -m fgr_accel.experiments --data DATA"""

import sys

from fgr_accel._core.messages import run_command
from fgr_accel.experiments._flags import parse_config

if __name__ == "__main__":
    config = parse_config(description=__doc__)
    from fgr_accel.experiments._experiment import run_experiment

    sys.exit(run_command(lambda: run_experiment(config)))
