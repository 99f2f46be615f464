"""The tables of a sweep that compares post-hoc methods."""

from fgr_accel._papers._gather import (
    Record,
    Row,
    Selection,
    clean,
    compared,
    difference,
    headline,
    is_regression,
    macro_f1_column,
    post_hoc_names,
    shifted,
    shifted_caption,
    unseen_domains,
)
from fgr_accel.calibrators import list_calibrators
from fgr_accel.calibrators._registry import inside_cord
from fgr_accel.experiments import post_hoc_baseline
from fgr_accel.report._markdown import markdown_table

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


def _unlike(test_set: str) -> bool:
    return test_set.split("/")[0] in _UNLIKE


def comparison_tables(record: Record, rows: list[Row]) -> list[str]:
    """Captions and tables, in turn."""
    lines = compared(record, rows)
    if is_regression(record):
        table = [[line.title, *map(line.text, _REGRESSION.values())] for line in lines]
        caption = f"{shifted_caption(record)}; the squared error is no percentage."
        return [caption, markdown_table(["Method", *_REGRESSION], table)]

    parts, domains = _main_table(record, lines), unseen_domains(record)
    if len(domains) > _MOST_DOMAIN_COLUMNS:
        table = [[name, *(line.text("ece", domain) for line in lines)] for name, domain in domains.items()]
        parts += ["ECE on each:", markdown_table(["Test images", *(line.title for line in lines)], table)]
    return parts + _differences_table(lines)


def _main_table(record: Record, lines: list[Row]) -> list[str]:
    caption, domains = f"{shifted_caption(record)}; NLL is in nats.", unseen_domains(record)
    columns: dict[str, tuple[str, Selection]] = {
        "Accuracy": ("accuracy", shifted),
        "ECE": ("ece", shifted),
        "NLL": ("nll", shifted),
    }
    if headline(record) == "worst_group":
        columns["Worst group"] = "worst_group", shifted
    columns |= macro_f1_column(lines)
    reads_model = set(post_hoc_names(record)) & set(list_calibrators(reads_model=True))
    if reads_model and any(map(_unlike, record["runs"][0]["test"])):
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


def _differences_table(lines: list[Row]) -> list[str]:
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
