"""A model's scores with their labels and domains: checks, files, and collection from a loader."""

from fgr_accel.predictions._collect import collect
from fgr_accel.predictions._predictions import Predictions

__all__ = ["Predictions", "collect"]
