"""A model's scores with their labels and domains: checks, files, and collection from a loader."""

from fgr_accel.predictions._collect import (
    collect,
    model_device as model_device,
    split_batch as split_batch,
    to_model as to_model,
)
from fgr_accel.predictions._predictions import (
    Predictions,
    binary_if_two_classes as binary_if_two_classes,
    domain_array as domain_array,
)

__all__ = ["Predictions", "collect"]
