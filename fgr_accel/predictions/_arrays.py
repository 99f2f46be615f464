"""Keeps the `evaluate` modules that users copied from version 0.1.0 working. They import this path."""

from fgr_accel._core.arrays import Array as Array, Scores as Scores, as_array as as_array
