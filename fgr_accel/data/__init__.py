"""Labelled images for the recipes, and corruptions to test on."""

from fgr_accel.data._corruptions import CORRUPTIONS, EXTRA_CORRUPTIONS, corrupt

__all__ = ["CORRUPTIONS", "EXTRA_CORRUPTIONS", "corrupt"]
