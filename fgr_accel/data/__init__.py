"""Corruptions to test on, and batches that are filled from several domains."""

from fgr_accel.data._corruptions import CORRUPTIONS, EXTRA_CORRUPTIONS, corrupt
from fgr_accel.data._sampler import DomainBatchSampler

__all__ = ["CORRUPTIONS", "EXTRA_CORRUPTIONS", "DomainBatchSampler", "corrupt"]
