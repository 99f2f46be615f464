"""Checkpoints: the one loader, and calibrated models in a folder, on the Hub, and with their model cards."""

from fgr_accel._core.digests import ImageDigests
from fgr_accel._core.preprocessing import Preprocessing
from fgr_accel.hub._calibrated import Calibrated, load_calibrated, served_model as served_model
from fgr_accel.hub._card_metrics import Evaluation as Evaluation, results_table as results_table
from fgr_accel.hub._checkpoint import Checkpoint
from fgr_accel.hub._layout import CONFIG as CONFIG, DIGESTS as DIGESTS, PROCESSOR as PROCESSOR, WEIGHTS as WEIGHTS
from fgr_accel.hub._load import load_checkpoint
from fgr_accel.hub._model_libraries import (
    class_names as class_names,
    folded_weights as folded_weights,
    is_transformers as is_transformers,
    library_of as library_of,
    mark_folded as mark_folded,
    output_count as output_count,
    preprocessing_of as preprocessing_of,
)
from fgr_accel.hub._onnx import export_onnx as export_onnx
from fgr_accel.hub._pairing import pair as pair, refuse_folded as refuse_folded
from fgr_accel.hub._remote import check_push as check_push, locate as locate, push_to_hub
from fgr_accel.hub._save import Contents as Contents, save_calibrated, write_checkpoint as write_checkpoint
from fgr_accel.hub._text import takes_text as takes_text
from fgr_accel.hub._weights_file import UnnamedArchitectureError as UnnamedArchitectureError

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
