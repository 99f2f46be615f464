"""Keeps the `evaluate` modules that users copied from version 0.1.0 working. They import this path."""

from fgr_accel.metrics._top_label_inputs import top_label_or_empty as top_label_or_empty
