"""The page of this metric's Space."""

from pathlib import Path

from fgr_accel.metrics.space_page import launch

if __name__ == "__main__":
    launch("ace", Path(__file__).with_name("README.md"))
