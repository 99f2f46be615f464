"""A sweep's plot: clean and shifted ECE for each method, and ECE by severity or along a scan."""

import math
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from fgr_accel.calibrators._registry import inside_cord
from fgr_accel.experiments._methods import method_info
from fgr_accel.experiments._sweeps._gather import Row, Selection, Sweep, clean, shifted


def sweep_figure(sweep: Sweep) -> Figure:
    rows = sweep.rows
    if sweep.compares_post_hoc:
        return _comparison_figure(sweep, rows)
    scan = [row for row in rows if row.value is not None]
    severities = sweep.config["severities"] if sweep.config["shifts"] else []
    domains = sweep.record["variants"] if sweep.averages_domains else []
    second = bool(scan) or len(severities) > 1 or len(domains) > 1
    figure = Figure(figsize=(11 if second else 6.5, max(3.8, 1.6 + 0.3 * len(rows))), layout="constrained")
    first, *others = figure.subplots(1, 1 + second, squeeze=False)[0]
    _by_method(first, sweep, rows)
    for ax in others:
        if scan:
            _along_scan(ax, rows, sweep.record["varies"])
        else:
            _by_test_sets(ax, sweep, rows, "ece")
        _finish(ax, "ece")
    first.spines[["top", "right"]].set_visible(False)
    return figure


def _by_method(ax: Any, sweep: Sweep, rows: list[Row]) -> None:
    kinds = [("Clean", "ece", clean, "o"), ("Shifted", "ece", shifted, "s")]
    kinds.append(("Shifted, after T", "ece_after_temperature", shifted, "^"))
    for offset, (label, metric, test_sets, marker) in enumerate(kinds):
        means, spreads = zip(*(_summary(row, metric, test_sets) for row in rows), strict=True)
        places = [place + (offset - 1) * 0.18 for place in range(len(rows))]
        ax.errorbar(means, places, xerr=spreads, fmt=marker, markersize=5, label=label)
    papers = {place: sweep.record["published"].get(row.method, {}).get("ece") for place, row in enumerate(rows)}
    papers = {place: value for place, value in papers.items() if value is not None}
    if papers:
        ax.plot(list(papers.values()), list(papers), "kx", label="Shifted, in the paper")
    ax.set_yticks(range(len(rows)), [row.title for row in rows])
    ax.set(xlabel="ECE, %", xlim=(0, 1.08 * ax.dataLim.xmax), ylim=(len(rows) - 0.5, -0.5))
    ax.grid(axis="x", alpha=0.3)
    ax.legend(frameon=False, fontsize="small", ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))


def _comparison_figure(sweep: Sweep, rows: list[Row]) -> Figure:
    """A panel for each training method. A study of CORD is about changed predictions, and any other about ECE."""
    cord = any(map(inside_cord, sweep.post_hoc_names))
    metric = "tpcr" if cord else sweep.headline()
    across = min(len(rows), 3)
    down = math.ceil(len(rows) / across)
    figure = Figure(figsize=(2.5 + max(4.5 * across, 7), 4.2 * down), layout="constrained")
    axes = figure.subplots(down, across, squeeze=False, sharey=True).ravel()
    for ax, row in zip(axes, rows, strict=False):
        lines = sweep.compared([row])
        if cord:
            lines = [line for line in lines if line.by_seed("tpcr").any()] + lines[-1:]
        _by_test_sets(ax, sweep, list({line.title: line for line in lines}.values()), metric)
        ax.set_title(row.title)
    for ax in axes:
        _finish(ax, metric, legend=False)
        ax.set_visible(ax.has_data())
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False, fontsize="small")
    return figure


def _finish(ax: Any, metric: str, legend: bool = True) -> None:
    ax.set(
        ylabel=f"{metric.upper()}, %",
        ylim=(min(0, 1.1 * ax.dataLim.ymin), max(ax.get_ylim()[1], 1.1 * ax.dataLim.ymax)),
    )
    if metric == "worst_group":
        ax.set_ylabel("Worst group's accuracy or r, × 100")
    ax.grid(axis="y", alpha=0.3)
    ax.spines[["top", "right"]].set_visible(False)
    if legend:
        ax.legend(frameon=False, fontsize="small")


def _by_test_sets(ax: Any, sweep: Sweep, rows: list[Row], metric: str) -> None:
    test_sets: dict[str, Any] = {"clean": clean}
    if sweep.config["shifts"]:
        label, line, width = "Severity", "-", 0.0
        test_sets |= {
            str(s): lambda name, s=s: shifted(name) and name.endswith(f"/{s}") for s in sweep.config["severities"]
        }
    else:
        label, line, width = "Test set", "none", 0.4
        test_sets |= sweep.unseen_domains
    colours = matplotlib.color_sequences["Dark2" if len(rows) <= 8 else "tab20"]
    for index, row in enumerate(rows):
        means, spreads = zip(*(_summary(row, metric, own) for own in test_sets.values()), strict=True)
        places = [place + (index / len(rows) - 0.5) * width for place in range(len(test_sets))]
        style = {"marker": "o", "markersize": 4, "linestyle": line, "color": colours[index % len(colours)]}
        ax.errorbar(places, means, spreads, label=row.title, **style)
    slanted = {"rotation": 60, "ha": "right", "fontsize": "small"} if len(test_sets) > 6 else {}
    ax.set_xticks(range(len(test_sets)), list(test_sets), **slanted)
    ax.set_xlabel(label)


def _along_scan(ax: Any, rows: list[Row], key: str) -> None:
    for method in dict.fromkeys(row.method for row in rows):
        own = [row for row in rows if row.method == method]
        if own[0].value is None:
            for label, test_sets, style in (("clean", clean, ":"), ("shifted", shifted, "--")):
                ax.axhline(
                    _summary(own[0], "ece", test_sets)[0], color="grey", ls=style, label=f"{own[0].title}, {label}"
                )
            continue
        for label, test_sets in (("clean", clean), ("shifted", shifted)):
            means, spreads = zip(*(_summary(row, "ece", test_sets) for row in own), strict=True)
            values = [str(row.value).strip("[]") for row in own]
            ax.errorbar(values, means, spreads, marker="o", markersize=4, label=f"{method_info(method).title}, {label}")
    ax.set_xlabel(key)


def _summary(row: Row, metric: str, test_sets: Selection) -> tuple[float, float]:
    """The mean and the standard deviation over the seeds."""
    values = row.by_seed(metric, test_sets)
    return values.mean(), values.std() if len(values) > 1 else 0
