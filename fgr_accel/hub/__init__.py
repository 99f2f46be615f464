"""Calibrated checkpoints for timm and transformers models: in a folder, on the Hub, and their model cards."""

from fgr_accel.hub._calibrated import Calibrated, load_calibrated
from fgr_accel.hub._remote import push_to_hub
from fgr_accel.hub._save import save_calibrated

__all__ = ["Calibrated", "load_calibrated", "push_to_hub", "save_calibrated"]
