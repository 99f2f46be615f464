"""Labelled images for the recipes, and corruptions to test on."""

from fgr_accel.data._corruptions import CORRUPTIONS, EXTRA_CORRUPTIONS, corrupt
from fgr_accel.data._sampler import DomainBatchSampler

__all__ = ["CORRUPTIONS", "EXTRA_CORRUPTIONS", "DomainBatchSampler", "corrupt"]
