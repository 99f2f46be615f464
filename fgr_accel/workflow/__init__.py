"""The steps from a model and images to a calibrated checkpoint. The commands and the recipes make the same calls."""

from fgr_accel.workflow._calibrate import calibrate
from fgr_accel.workflow._images import open_images
from fgr_accel.workflow._threshold import threshold

__all__ = ["calibrate", "open_images", "threshold"]
