"""Plots and the HTML report. Each plot draws on the matplotlib axes that it is given, and returns them."""

from fgr_accel.report._page import write_report
from fgr_accel.report._plots import plot_confidence, plot_reliability, plot_severity, plot_worst_classes

__all__ = ["plot_confidence", "plot_reliability", "plot_severity", "plot_worst_classes", "write_report"]
