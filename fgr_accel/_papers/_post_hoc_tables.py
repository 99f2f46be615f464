"""The tables of a sweep that compares post-hoc methods."""

import statistics

from fgr_accel._papers._gather import (
    DIGITS,
    Cells,
    Record,
    Row,
    clean,
    compared,
    difference,
    domain_cells,
    headline,
    shifted,
    shifted_caption,
)
from fgr_accel.report import markdown_table

# The corruptions that are least like any of the shift-aware temperature's own perturbations.
_UNLIKE = ("impulse_noise", "glass_blur", "zoom_blur", "snow", "frost", "pixelate")


def _unlike(cell: str) -> bool:
    return cell.split("/")[0] in _UNLIKE


def comparison_tables(record: Record, rows: list[Row]) -> list[str]:
    lines, names, domains = compared(record, rows), record["config"]["compare"], domain_cells(record)
    if "pearson" in record["runs"][0]["test"]["clean"]:
        shown = {"Pearson r × 100": "pearson", "The lower of urban and rural": "worst_group", "Squared error": "mse"}
        table = [[line.title, *map(line.cell, shown.values())] for line in lines]
        return [
            f"{shifted_caption(record)}; the squared error is no percentage.",
            markdown_table(["Method", *shown], table),
        ]
    columns: dict[str, tuple[str, Cells]] = {
        "Accuracy": ("accuracy", shifted),
        "ECE": ("ece", shifted),
        "NLL": ("nll", shifted),
    }
    if headline(record) == "worst_group":
        columns["Worst group"] = "worst_group", shifted
    if "shift_aware" in names and any(map(_unlike, record["runs"][0]["test"])):
        columns["ECE, unlike"] = "ece", _unlike
    columns |= {f"ECE, {name}": ("ece", cells) for name, cells in domains.items() if 1 < len(domains) < 6}
    columns |= {"TPCR": ("tpcr", shifted), "Clean ECE": ("ece", clean), "Clean NLL": ("nll", clean)}
    if not any(any(line.figures("tpcr").values()) for line in lines):
        del columns["TPCR"]
    table = [[line.title, *(line.cell(*column) for column in columns.values())] for line in lines]
    notes = f' "Unlike" is {", ".join(_UNLIKE)}.' * ("ECE, unlike" in columns)
    notes += " No prediction changed: TPCR is exactly 0." * ("TPCR" not in columns)
    parts = [f"{shifted_caption(record)}; NLL is in nats.{notes}", markdown_table(["Method", *columns], table)]
    if len(domains) >= 6:
        table = [[name, *(line.cell("ece", cells) for line in lines)] for name, cells in domains.items()]
        parts += ["ECE on each:", markdown_table(["Test images", *(line.title for line in lines)], table)]

    pairs = [(line, line._replace(post_hoc=base)) for line in lines if (base := _baseline(line.post_hoc, names))]
    if pairs:
        measures = {
            "ECE": ("ece", shifted),
            "NLL": ("nll", shifted),
            "Clean ECE": ("ece", clean),
            "Clean NLL": ("nll", clean),
        }
        table = [
            [
                line.title,
                f"{_mean_ece(line) / _mean_ece(base):.2f}",
                *(
                    difference(line.figures(*m), base.figures(*m), DIGITS.get(m[0], 1) + (m[0] == "nll"))
                    for m in measures.values()
                ),
            ]
            for line, base in pairs
        ]
        against = "the same calibrator without CORD" if pairs[0][0].post_hoc.startswith("cord_") else "temperature"
        parts.append(f"Against {against}: the ratio, and differences seed by seed with 95% t-intervals.")
        parts.append(markdown_table(["Method", "ECE ratio", *measures], table))
    return parts


def _mean_ece(row: Row) -> float:
    return statistics.fmean(row.figures("ece").values())


def _baseline(name: str, names: list[str]) -> str | None:
    if name.startswith("cord_") and name.removeprefix("cord_") in [*names, "temperature"]:
        return name.removeprefix("cord_")
    return "temperature" if name == "shift_aware" else None
