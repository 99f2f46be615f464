"""Checkpoints: the one loader, and calibrated models in a folder, on the Hub, in ONNX, and with their model cards."""

from fgr_accel.data._digests import ImageDigests
from fgr_accel.data._preprocessing import Preprocessing
from fgr_accel.hub._calibrated import Calibrated, Decided, load_calibrated, save_calibrated
from fgr_accel.hub._checkpoint import Checkpoint
from fgr_accel.hub._load import load_checkpoint
from fgr_accel.hub._onnx import export_onnx
from fgr_accel.hub._remote import push_to_hub

__all__ = [
    "Calibrated",
    "Checkpoint",
    "Decided",
    "ImageDigests",
    "Preprocessing",
    "export_onnx",
    "load_calibrated",
    "load_checkpoint",
    "push_to_hub",
    "save_calibrated",
]
