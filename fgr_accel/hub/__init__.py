"""Checkpoints: the one loader, and calibrated models in a folder, on the Hub, and with their model cards."""

from fgr_accel.data._digests import ImageDigests
from fgr_accel.data._preprocessing import Preprocessing
from fgr_accel.hub._calibrated import Calibrated, load_calibrated
from fgr_accel.hub._checkpoint import Checkpoint
from fgr_accel.hub._load import load_checkpoint
from fgr_accel.hub._remote import push_to_hub
from fgr_accel.hub._save import save_calibrated

__all__ = [
    "Calibrated",
    "Checkpoint",
    "ImageDigests",
    "Preprocessing",
    "load_calibrated",
    "load_checkpoint",
    "push_to_hub",
    "save_calibrated",
]
