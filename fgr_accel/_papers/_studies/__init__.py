"""Experiments that are not a grid of training methods. Each module has the same names.

`Settings` checks the file's keys, `jobs` lists the work, `run` does one job, and `describe` and `figure` draw the
record. `write_miniature` makes the data of a smoke run.
"""

from typing import Any

from fgr_accel._papers._studies import colored_mnist, cord

STUDIES: dict[str, Any] = {"colored_mnist": colored_mnist, "cord": cord}
