"""A sweep's plot: clean and shifted ECE for each method, and ECE by severity or along a scan."""

import statistics
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from fgr_accel.experiments._methods import METHODS
from fgr_accel.experiments._sweep_rows import DOMAIN, Record, Row, clean, rows_of, shifted


def sweep_figure(record: Record) -> Figure:
    rows = rows_of(record)
    scan = [row for row in rows if row.value is not None]
    severities = record["config"]["severities"] if record["config"]["shifts"] else []
    domains = record["variants"] if record["varies"] == DOMAIN else []
    second = bool(scan) or len(severities) > 1 or len(domains) > 1
    figure = Figure(figsize=(11 if second else 6.5, max(3.8, 1.6 + 0.3 * len(rows))), layout="constrained")
    first, *others = figure.subplots(1, 1 + second, squeeze=False)[0]
    _by_method(first, record, rows)
    for ax in others:
        if scan:
            _along_scan(ax, scan, record["varies"])
        elif domains:
            _by_cells(ax, rows, {domain: f"unseen/{domain}".__eq__ for domain in domains}, "Domain left out", "none")
        else:
            cells = {str(s): lambda cell, s=s: shifted(cell) and cell.endswith(f"/{s}") for s in severities}
            _by_cells(ax, rows, {"clean": clean} | cells, "Severity", "-")
        ax.set(ylabel="ECE, %", ylim=(0, None))
        ax.legend(frameon=False, fontsize="small")
        ax.grid(axis="y", alpha=0.3)
    for ax in figure.axes:
        ax.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{record['title']} ({record['scale']} scale)")
    return figure


def _by_method(ax: Any, record: Record, rows: list[Row]) -> None:
    kinds = [("Clean", "ece", clean, "o"), ("Shifted", "ece", shifted, "s")]
    kinds.append(("Shifted, after T", "ece_after_temperature", shifted, "^"))
    for offset, (label, metric, cells, marker) in enumerate(kinds):
        means, spreads = zip(*(_summary(row, metric, cells) for row in rows), strict=True)
        places = [place + (offset - 1) * 0.18 for place in range(len(rows))]
        ax.errorbar(means, places, xerr=spreads, fmt=marker, markersize=5, label=label)
    papers = {place: record["published"].get(row.method, {}).get("ece") for place, row in enumerate(rows)}
    papers = {place: value for place, value in papers.items() if value is not None}
    if papers:
        ax.plot(list(papers.values()), list(papers), "kx", label="Shifted, in the paper")
    ax.set_yticks(range(len(rows)), [row.title for row in rows])
    ax.set(xlabel="ECE, %", xlim=(0, None), ylim=(len(rows) - 0.5, -0.5))
    ax.grid(axis="x", alpha=0.3)
    ax.legend(frameon=False, fontsize="small", ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))


def _by_cells(ax: Any, rows: list[Row], cells: dict[str, Any], label: str, line: str) -> None:
    colours = matplotlib.color_sequences["Dark2" if len(rows) <= 8 else "tab20"]
    for index, row in enumerate(rows):
        means, spreads = zip(*(_summary(row, "ece", own) for own in cells.values()), strict=True)
        places = [place + (index / len(rows) - 0.5) * 0.4 * (line == "none") for place in range(len(cells))]
        style = {"marker": "o", "markersize": 4, "linestyle": line, "color": colours[index % len(colours)]}
        ax.errorbar(places, means, spreads, label=row.title, **style)
    ax.set_xticks(range(len(cells)), list(cells))
    ax.set_xlabel(label)


def _along_scan(ax: Any, rows: list[Row], key: str) -> None:
    for method in dict.fromkeys(row.method for row in rows):
        own = [row for row in rows if row.method == method]
        for label, cells in (("clean", clean), ("shifted", shifted)):
            means, spreads = zip(*(_summary(row, "ece", cells) for row in own), strict=True)
            values = [str(row.value).strip("[]") for row in own]
            ax.errorbar(values, means, spreads, marker="o", markersize=4, label=f"{METHODS[method].title}, {label}")
    ax.set_xlabel(key)


def _summary(row: Row, metric: str, cells: Any) -> tuple[float, float]:
    values = list(row.figures(metric, cells).values())
    return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else 0
