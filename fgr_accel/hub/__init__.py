"""Calibrated checkpoints for timm and transformers models: in a folder, on the Hub, and their model cards."""

from fgr_accel.hub._calibrated import Calibrated, load_calibrated
from fgr_accel.hub._card_metrics import Evaluation as Evaluation, results_table as results_table
from fgr_accel.hub._model_libraries import (
    CONFIG as CONFIG,
    PROCESSOR as PROCESSOR,
    WEIGHTS as WEIGHTS,
    Transform as Transform,
    class_names as class_names,
    default_preprocessing as default_preprocessing,
    is_transformers as is_transformers,
    load_model as load_model,
    normalisation as normalisation,
    output_count as output_count,
)
from fgr_accel.hub._pairing import pair as pair, refuse_folded as refuse_folded
from fgr_accel.hub._remote import check_push as check_push, locate as locate, push_to_hub
from fgr_accel.hub._save import save_calibrated, write_checkpoint as write_checkpoint
from fgr_accel.hub._timm_file import TrainedModel as TrainedModel, load_timm_file as load_timm_file

__all__ = ["Calibrated", "load_calibrated", "push_to_hub", "save_calibrated"]
