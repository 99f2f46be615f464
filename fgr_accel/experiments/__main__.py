"""The training recipe, for an install without the repository: accelerate launch -m fgr_accel.experiments --data DATA"""

import sys

from fgr_accel.experiments import parse_config, run_experiment

if __name__ == "__main__":
    try:
        run_experiment(parse_config(description=__doc__))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
