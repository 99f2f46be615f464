"""The tables and the plot of a sweep, drawn from its results file."""

from pathlib import Path

from fgr_accel._core.files import atomic, write_text
from fgr_accel._core.text import markdown_table
from fgr_accel.calibrators import list_calibrators
from fgr_accel.calibrators._registry import inside_cord
from fgr_accel.experiments._methods import method_info
from fgr_accel.experiments._post_hoc_methods import post_hoc_baseline
from fgr_accel.experiments._sweeps._gather import Record, Row, Selection, Sweep, clean, difference, shifted
from fgr_accel.experiments._sweeps._plan import STUDIES
from fgr_accel.experiments._sweeps._plot import sweep_figure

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
# The corruptions that are least like any of the shift-aware temperature's own perturbations.
_UNLIKE = ("impulse_noise", "glass_blur", "zoom_blur", "snow", "frost", "pixelate")
_MOST_DOMAIN_COLUMNS = 5
_REGRESSION = {"Pearson r × 100": "pearson", "The lower of urban and rural": "worst_group", "Squared error": "mse"}
# Each difference's metric, test sets and decimals.
_DIFFERENCES = {
    "ECE": ("ece", shifted, 1),
    "NLL": ("nll", shifted, 4),
    "Clean ECE": ("ece", clean, 1),
    "Clean NLL": ("nll", clean, 4),
}


def write_report(record: Record, stem: Path) -> str:
    """Write `stem`.md and `stem`.png, and return the text."""
    text = page = f"## {record['title']}\n\n{describe(record)}"
    if draw(record, stem.with_name(f"{stem.name}.png")):
        page += f"\n![{record['title']}]({stem.name}.png)\n"
    write_text(stem.with_name(f"{stem.name}.md"), page)
    return text


def draw(record: Record, path: Path) -> bool:
    """Write the plot. Returns whether there was anything to plot."""
    if "study" in record and record["runs"]:
        figure = STUDIES[record["study"]].figure(record)
    elif "study" not in record and (sweep := Sweep(record)).rows and len(sweep.rows[0].by_seed(sweep.headline())):
        figure = sweep_figure(sweep)
    else:
        return False
    figure.suptitle(f"{record['title']} ({record['scale']} scale)", parse_math=False)
    with atomic(path) as scratch:
        figure.savefig(scratch, dpi=100)
    return True


def describe(record: Record) -> str:
    """The command, what it ran, and the tables, as Markdown."""
    runs = record["runs"]
    parts = [f"```sh\n{record['command']}\n```"]
    if len(runs) < record["planned"]:
        parts.append(
            f"**Only {len(runs)} of {record['planned']} runs are finished.** `--table` reports without training."
        )
    if record["scale"] == "smoke":
        parts.append("**A smoke run. Its metrics mean nothing.**")
    if "study" in record:
        if runs:
            took = _duration(sum(run["seconds"] for run in runs))
            parts.append(f"{len(runs)} jobs took {took} on {_hardware(runs)}.")
        parts += STUDIES[record["study"]].describe(record)
    elif rows := (sweep := Sweep(record)).rows:
        parts += [_what_ran(sweep, rows), *_early_epochs(sweep)]
        if sweep.compares_post_hoc:
            parts += _comparison_tables(sweep, rows)
        else:
            parts += [*_shifted_tables(sweep, rows), *_domains_table(sweep, rows), *_clean_table(rows)]
    return "\n\n".join(parts) + "\n"


def _what_ran(sweep: Sweep, rows: list[Row]) -> str:
    runs, config = sweep.runs, sweep.config
    took = _duration(sum(run["training_seconds"] - run["shared_seconds"] + run["scoring_seconds"] for run in runs))
    size = f" at {config['image_size']} px" if config["image_size"] else ""
    caching = ", besides the pass that caches the features" if config["cache_features"] else ""
    counts = [len(row.seeds) for row in rows]
    seeds = " to ".join(map(str, sorted({min(counts), max(counts)})))
    over = "of one seed" if max(counts) == 1 else f"as the mean ± standard deviation over {seeds} seeds"
    return (
        f"`{config['model']}`{size} for {config['epochs']} epochs. {len(runs)} runs took {took} on "
        f"{_hardware(runs)}, with torch {sweep.record['versions']['torch']}{caching}. Metrics are percentages, {over}."
    )


def _early_epochs(sweep: Sweep) -> list[str]:
    config, titles = sweep.config, []
    for run in sweep.runs:
        method = method_info(run["method"])
        epoch = next(entry["epoch"] for entry in run["validation"] if entry["gamma"] == run["gamma"])
        if method.base and epoch <= method.start(config.get("method_args", {}), config["fgr_start"]):
            titles.append(method.title)
    if not titles:
        return []
    return [
        f"**In {len(titles)} run(s) ({', '.join(dict.fromkeys(titles))}) the best validation epoch came before the "
        "method's own start, so the model is its base's.** `--select last` keeps the last epoch."
    ]


def _shifted_tables(sweep: Sweep, rows: list[Row]) -> list[str]:
    names = list(filter(shifted, sweep.runs[0]["test"]))
    if not names:
        return []
    columns: dict[str, tuple[str, Selection]] = {title: (metric, shifted) for title, metric in _SHIFTED.items()}
    columns |= sweep.macro_f1_column()
    if 0 < sum(map(_shifted_without_jpeg, names)) < len(names):
        columns["ECE without JPEG"] = "ece", _shifted_without_jpeg
    table = []
    for row in rows:
        published = sweep.record["published"].get(row.method, {}) if row.value is None else {}
        table.append([row.title])
        for metric, test_sets in columns.values():
            in_paper = f" [{published[metric]:g}]" if metric in published and test_sets is shifted else ""
            table[-1].append(row.text(metric, test_sets) + in_paper)
    caption = sweep.shifted_caption()
    if any(row.method in sweep.record["published"] for row in rows):
        caption += f". In brackets, the paper's results for {sweep.record['published_for']}"
    return [f"{caption}:", markdown_table(["Method", *columns], table), *_differences_table(rows)]


def _shifted_without_jpeg(test_set: str) -> bool:
    return shifted(test_set) and test_set.split("/")[0] != "jpeg_compression"


def _differences_table(rows: list[Row]) -> list[str]:
    """Each method against its base, or else against cross-entropy."""
    by_method, columns = {row.method: row for row in rows if row.value is None}, list(_SHIFTED)[:3]
    table = []
    for row in rows:
        base = by_method.get(method_info(row.method).base or "ce")
        if base is not None and base.method != row.method and len(row.seeds & base.seeds) > 1:
            texts = [difference(row.by_seed(_SHIFTED[title]), base.by_seed(_SHIFTED[title])) for title in columns]
            table.append([f"{row.title} − {base.title.lower()}", *texts])
    if not table:
        return []
    caption = "The same metrics as differences, seed by seed, with 95% t-intervals:"
    return [caption, markdown_table(["Difference", *columns], table)]


def _domains_table(sweep: Sweep, rows: list[Row]) -> list[str]:
    if not sweep.averages_domains:
        return []
    domains = sweep.unseen_domains
    table = [
        [row.title, *(f"{row.text('accuracy', domain)} / {row.text('ece', domain)}" for domain in domains.values())]
        for row in rows
    ]
    return ["Accuracy / ECE on each domain that was left out:", markdown_table(["Method", *domains], table)]


def _clean_table(rows: list[Row]) -> list[str]:
    table = []
    for row in rows:
        gammas = ", ".join(f"{gamma:g}" for gamma in sorted({run["gamma"] for run in row.runs} - {None}))
        table.append([row.title, gammas, *(row.text(metric, clean) for metric in _CLEAN.values())])
    return ["Test images like the training images:", markdown_table(["Method", "γ", *_CLEAN], table)]


def _hardware(runs: list[Record]) -> str:
    return " and ".join(sorted({run["hardware"] for run in runs}))


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} hours" if seconds > 7200 else f"{seconds / 60:.1f} minutes"


def _unlike(test_set: str) -> bool:
    return test_set.split("/")[0] in _UNLIKE


def _comparison_tables(sweep: Sweep, rows: list[Row]) -> list[str]:
    """Captions and tables, in turn."""
    lines = sweep.compared(rows)
    if sweep.is_regression:
        table = [[line.title, *map(line.text, _REGRESSION.values())] for line in lines]
        caption = f"{sweep.shifted_caption()}; the squared error is no percentage."
        return [caption, markdown_table(["Method", *_REGRESSION], table)]

    parts, domains = _post_hoc_table(sweep, lines), sweep.unseen_domains
    if len(domains) > _MOST_DOMAIN_COLUMNS:
        table = [[name, *(line.text("ece", domain) for line in lines)] for name, domain in domains.items()]
        parts += ["ECE on each:", markdown_table(["Test images", *(line.title for line in lines)], table)]
    return parts + _post_hoc_differences(lines)


def _post_hoc_table(sweep: Sweep, lines: list[Row]) -> list[str]:
    caption, domains = f"{sweep.shifted_caption()}; NLL is in nats.", sweep.unseen_domains
    columns: dict[str, tuple[str, Selection]] = {
        "Accuracy": ("accuracy", shifted),
        "ECE": ("ece", shifted),
        "NLL": ("nll", shifted),
    }
    if sweep.headline() == "worst_group":
        columns["Worst group"] = "worst_group", shifted
    columns |= sweep.macro_f1_column()
    reads_model = set(sweep.post_hoc_names) & set(list_calibrators(reads_model=True))
    if reads_model and any(map(_unlike, sweep.runs[0]["test"])):
        columns["ECE, unlike"] = "ece", _unlike
        caption += f' "Unlike" is {", ".join(_UNLIKE)}.'
    if 1 < len(domains) <= _MOST_DOMAIN_COLUMNS:
        columns |= {f"ECE, {name}": ("ece", domain) for name, domain in domains.items()}
    if any(line.by_seed("tpcr").any() for line in lines):
        columns["TPCR"] = "tpcr", shifted
    else:
        caption += " No prediction changed: TPCR is exactly 0."
    columns |= {"Clean ECE": ("ece", clean), "Clean NLL": ("nll", clean)}
    table = [[line.title, *(line.text(*column) for column in columns.values())] for line in lines]
    return [caption, markdown_table(["Method", *columns], table)]


def _post_hoc_differences(lines: list[Row]) -> list[str]:
    scored = {line.post_hoc for line in lines}
    table, against = [], {}
    for line in lines:
        name = post_hoc_baseline(line.post_hoc)
        if name is None or name not in scored:
            continue
        base = line.after(name)
        against["the same calibrator without CORD" if inside_cord(line.post_hoc) else name] = True
        differences = [
            difference(line.by_seed(metric, test_sets), base.by_seed(metric, test_sets), digits)
            for metric, test_sets, digits in _DIFFERENCES.values()
        ]
        table.append([line.title, f"{line.by_seed('ece').mean() / base.by_seed('ece').mean():.2f}", *differences])
    if not table:
        return []
    caption = f"Against {', or '.join(against)}: the ratio, and differences seed by seed with 95% t-intervals."
    return [caption, markdown_table(["Method", "ECE ratio", *_DIFFERENCES], table)]
