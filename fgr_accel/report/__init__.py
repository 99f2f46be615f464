"""Plots. Each draws on the matplotlib axes that it is given, and returns them."""

from fgr_accel.report._plots import plot_reliability

__all__ = ["plot_reliability"]
