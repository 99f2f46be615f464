"""`python -m fgr_accel.cli`, the form of the command that `accelerate launch` takes."""

import sys

from fgr_accel.cli import main

if __name__ == "__main__":
    sys.exit(main())
