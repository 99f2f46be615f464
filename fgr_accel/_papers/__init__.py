"""What `recipes/reproduce.py` runs: grids of trainings and other studies, and their tables and plots."""

from fgr_accel._papers._command import reproduce as reproduce
from fgr_accel._papers._report import describe as describe, draw as draw
