"""The tables and the plot of a sweep, drawn from its results file."""

from pathlib import Path

from fgr_accel._core.files import atomic, write_text
from fgr_accel._papers._gather import (
    DOMAINS,
    Record,
    Row,
    clean,
    difference,
    domain_cells,
    headline,
    rows_of,
    shifted,
    shifted_caption,
)
from fgr_accel._papers._plot import sweep_figure
from fgr_accel._papers._post_hoc_tables import comparison_tables
from fgr_accel._papers._studies import STUDIES
from fgr_accel.experiments import METHODS
from fgr_accel.report import markdown_table

_SHIFTED = {
    "Accuracy": "accuracy",
    "ECE": "ece",
    "ECE after T": "ece_after_temperature",
    "CECE": "classwise_ece",
    "ACE": "ace",
}
_CLEAN = {
    "Accuracy": "accuracy",
    "ECE": "ece",
    "Conf. − acc.": "overconfidence",
    "ECE after T": "ece_after_temperature",
}


def write_report(record: Record, stem: Path) -> str:
    """Write `stem`.md and `stem`.png, and return the text."""
    text = f"## {record['title']}\n\n{describe(record)}"
    plotted = draw(record, stem.with_name(f"{stem.name}.png"))
    write_text(stem.with_name(f"{stem.name}.md"), text + f"\n![{record['title']}]({stem.name}.png)\n" * plotted)
    return text


def draw(record: Record, path: Path) -> bool:
    """Whether there was anything to plot."""
    study = STUDIES.get(record.get("study", ""))
    if not (record["runs"] if study else any(row.figures(headline(record)) for row in rows_of(record))):
        return False
    figure = (study.figure if study else sweep_figure)(record)
    figure.suptitle(f"{record['title']} ({record['scale']} scale)", parse_math=False)
    with atomic(path) as scratch:
        figure.savefig(scratch, dpi=100)
    return True


def describe(record: Record) -> str:
    runs, config = record["runs"], record["config"]
    parts = [f"```sh\n{record['command']}\n```"]
    if len(runs) < record["planned"]:
        parts.append(
            f"**Only {len(runs)} of {record['planned']} runs are finished.** `--table` reports without training."
        )
    if record["scale"] == "smoke":
        parts.append("**A smoke run. Its figures mean nothing.**")
    hardware = " and ".join(sorted({run["hardware"] for run in runs}))
    if "study" in record:
        parts += [f"{len(runs)} jobs took {_duration(sum(run['seconds'] for run in runs))} on {hardware}."] * bool(runs)
        return "\n\n".join(parts + STUDIES[record["study"]].describe(record)) + "\n"
    if not (rows := rows_of(record)):
        return "\n\n".join(parts) + "\n"
    took = _duration(sum(run["training_seconds"] - run["shared_seconds"] + run["scoring_seconds"] for run in runs))
    seeds = " to ".join(map(str, sorted({min(n := [len(row.seeds) for row in rows]), max(n)})))
    size = f" at {config['image_size']} px" if config["image_size"] else ""
    parts.append(
        f"`{config['model']}`{size} for {config['epochs']} epochs. {len(runs)} runs took {took} "
        f"on {hardware}, with torch {record['versions']['torch']}"
        f"{', besides the pass that caches the features' * config['cache_features']}. Figures are percentages, "
        + ("of one seed." if seeds == "1" else f"as the mean ± standard deviation over {seeds} seeds.")
    )
    early = [run for run in runs if METHODS[run["method"]].base and _epoch(run) <= _start(run, config)]
    if early:
        names = ", ".join(dict.fromkeys(METHODS[run["method"]].title for run in early))
        parts.append(
            f"**In {len(early)} run(s) ({names}) the best validation epoch came before the method's own start, so "
            "the model is its base's.** `--select last` keeps the last epoch."
        )
    if config.get("compare"):
        return "\n\n".join(parts + comparison_tables(record, rows)) + "\n"
    parts += _shifted_tables(record, rows)
    if record["varies"] in DOMAINS:
        cells = domain_cells(record)
        table = [
            [row.title, *(f"{row.cell('accuracy', own)} / {row.cell('ece', own)}" for own in cells.values())]
            for row in rows
        ]
        parts += ["Accuracy / ECE on each domain that was left out:", markdown_table(["Method", *cells], table)]
    table = [[row.title, _gammas(row), *(row.cell(metric, clean) for metric in _CLEAN.values())] for row in rows]
    parts += ["Test images like the training images:", markdown_table(["Method", "γ", *_CLEAN], table)]
    return "\n\n".join(parts) + "\n"


def _shifted_tables(record: Record, rows: list[Row]) -> list[str]:
    names = [cell for cell in record["runs"][0]["test"] if shifted(cell)]
    if not names:
        return []
    what = shifted_caption(record)

    def unfiltered(cell: str) -> bool:
        return shifted(cell) and not cell.startswith("jpeg")

    jpeg = 0 < sum(map(unfiltered, names)) < len(names)
    table = []
    for row in rows:
        paper = record["published"].get(row.method, {}) if row.value is None else {}
        cells = [
            row.cell(metric) + (f" [{paper[metric]:g}]" if metric in paper else "") for metric in _SHIFTED.values()
        ]
        table.append([row.title, *cells, *[row.cell("ece", unfiltered)] * jpeg])
    if any(row.method in record["published"] for row in rows):
        what += f". In brackets, the paper's figures for {record['published_for']}"
    parts = [f"{what}:", markdown_table(["Method", *_SHIFTED, *["ECE without JPEG"] * jpeg], table)]

    by_method = {row.method: row for row in rows if row.value is None}
    pairs = [(row, by_method.get(METHODS[row.method].base or "ce")) for row in rows if row.method != "ce"]
    compared = ["accuracy", "ece", "ece_after_temperature"]
    table = [
        [f"{row.title} − {other.title.lower()}", *(difference(row.figures(m), other.figures(m)) for m in compared)]
        for row, other in pairs
        if other is not None and len(row.seeds.keys() & other.seeds.keys()) > 1
    ]
    if table:
        parts.append("The same figures as differences, seed by seed, with 95% t-intervals:")
        parts.append(markdown_table(["Difference", *list(_SHIFTED)[:3]], table))
    return parts


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} hours" if seconds > 7200 else f"{seconds / 60:.1f} minutes"


def _start(run: Record, config: Record) -> int:
    if METHODS[run["method"]].perturbs:
        return config["method_args"].get(run["method"], {}).get("start", 0)
    return config["fgr_start"]


def _epoch(run: Record) -> int:
    return next(entry["epoch"] for entry in run["validation"] if entry["gamma"] == run["gamma"])


def _gammas(row: Row) -> str:
    return ", ".join(f"{g:g}" for g in sorted({run["gamma"] for runs in row.seeds.values() for run in runs} - {None}))
