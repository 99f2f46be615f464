"""Plots and the HTML report. Each plot draws on the matplotlib axes that it is given, and returns them."""

from fgr_accel.report._findings import findings as findings
from fgr_accel.report._markdown import markdown_table as markdown_table, printable as printable
from fgr_accel.report._page import write_report
from fgr_accel.report._plots import (
    diagram_bins as diagram_bins,
    plot_confidence,
    plot_reliability,
    plot_severity,
    plot_worst_classes,
)
from fgr_accel.report._risk_summary import (
    curve_table as curve_table,
    describe_risk_level as describe_risk_level,
    label_table as label_table,
)
from fgr_accel.report._summary import (
    compare as compare,
    describe_changes as describe_changes,
    difference_table as difference_table,
    domain_table as domain_table,
    metric_table as metric_table,
    show as show,
    show_range as show_range,
    summarise as summarise,
    verdict as verdict,
)

__all__ = ["plot_confidence", "plot_reliability", "plot_severity", "plot_worst_classes", "write_report"]
