"""A verdict as one self-contained HTML page, with the strangest images beside ordinary ones."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fgr_accel._core.files import StrPath, write_text
from fgr_accel.deployment._verdict import Verdict, largest_moves, sentences, table_of_parts
from fgr_accel.report._pictures import data_url, thumbnail

_MOST_CLASSES, _MOST_FILES = 12, 1000


def write_verdict_page(verdict: Verdict, path: StrPath, advice: Sequence[str] = ()) -> None:
    """The page loads nothing and runs no script. It has pictures if the traffic came as files."""
    import jinja2

    def pictures(places: list[int]) -> list[tuple[Path, str | None]]:
        return [(verdict.files[place], thumbnail(verdict.files[place])) for place in places] if verdict.files else []

    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(
        Path(__file__).with_name("verdict.html.jinja").read_text(encoding="utf-8")
    )
    page = template.render(
        verdict=verdict,
        sentences=sentences(verdict),
        advice=advice,
        table=table_of_parts(verdict),
        plot=_plot_of_parts(verdict) if any(verdict.parts.values()) else None,
        shares=largest_moves(verdict)[:_MOST_CLASSES],
        unusual=pictures(verdict.unusual),
        ordinary=pictures(verdict.ordinary),
        lists={"unfamiliar images, the strangest first": verdict.unfamiliar, "unreadable files": verdict.unreadable},
        most=_MOST_FILES,
    )
    write_text(path, page.encode("utf-8", "backslashreplace").decode("utf-8"))


def _plot_of_parts(verdict: Verdict) -> str:
    """The estimated accuracy and the changed fraction of each folder, as a data URL."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    tested = {name: part for name, part in verdict.parts.items() if part is not None}
    figure, parts, x = Figure((8.5, 3.6), layout="constrained"), tested.values(), range(len(tested))
    ax = figure.subplots()
    ax.axhline(verdict.reference_accuracy, color="0.6", linestyle="--", linewidth=1, label="Accuracy on the reference")
    lines = {"Estimated accuracy, with its range": [part.accuracy_range for part in parts]}
    if changed := [part.changed_share_interval for part in parts if part.changed_share_interval]:
        lines["Changed, with 95% interval"] = changed
    for label, intervals in lines.items():
        value, low, high = np.array(intervals).T
        ax.errorbar(x, value, np.abs([value - low, high - value]), fmt="o-", capsize=3, label=label)
    names = [Path(name).name.encode("utf-8", "replace").decode()[:24] for name in tested]
    step = len(names) // 30 + 1
    ax.set_xticks(x[::step], names[::step], rotation=30, ha="right", parse_math=False)
    ax.set_ylim(-0.03, 1.03)
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(file := io.BytesIO(), format="png", dpi=150)
    return data_url(file.getvalue(), "image/png")
