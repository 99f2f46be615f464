"""Decisions with a guarantee: which predictions to accept, and sets of classes that hold the true one."""

from fgr_accel.decisions._sets import PredictionSets
from fgr_accel.decisions._threshold import AcceptThreshold

__all__ = ["AcceptThreshold", "PredictionSets"]
