"""The tables about natural shifts, from the file that benchmarks/natural_shifts.py wrote."""

import pandas as pd
import views_results

from fgr_accel._core.files import read_json
from fgr_accel._core.text import markdown_table
from fgr_accel.experiments._results import spread

TRAININGS = {
    "ce": "Cross-entropy",
    "randaugment": "RandAugment",
    "no_style": "The two lines, without the kinds of style",
    "two_lines": "The two lines",
    "head_first": "Cross-entropy, head first",
    "default": "The two lines, head first (the default)",
}
SOURCES = {"art_painting": "Paintings", "sketch": "Sketches", "amazon": "Product pictures", "barcelona": "Blood cells"}
COLUMNS = {
    "Own domain: accuracy": (True, "accuracy"),
    "Own: ECE after T": (True, "ece_after_temperature"),
    "Other domains: accuracy": (False, "accuracy"),
    "Other: ECE": (False, "ece"),
    "Other: ECE after T": (False, "ece_after_temperature"),
}
DEVELOPMENT = "bccd"  # the design was chosen on this laboratory, so it is not scored


def scores(model: str) -> pd.DataFrame:
    """For each training, seed and source, the percentages on its own domain and their means over the others."""
    lines = [
        {key: run[key] for key in ("training", "seed", "source")} | {"own": test_set == "clean"} | metrics
        for run in read_json(views_results.RESULTS / "natural_shifts.json", "results")["runs"]
        for test_set, metrics in run["test"].items()
        if run["model"] == model and test_set != DEVELOPMENT
    ]
    return 100 * pd.DataFrame(lines).groupby(["training", "own", "source", "seed"]).mean()


def cell(frame: pd.DataFrame, training: str, own: bool, metric: str) -> str:
    return spread(frame.loc[training, own][metric].groupby("seed").mean())


def means(model: str) -> str:
    frame = scores(model)
    rows = [[title, *(cell(frame, name, *column) for column in COLUMNS.values())] for name, title in TRAININGS.items()]
    return markdown_table(["Training", *COLUMNS], rows)


def by_source(model: str) -> str:
    frame = scores(model).groupby(["training", "own", "source"]).mean()
    shown = (True, "accuracy"), (False, "accuracy"), (False, "ece_after_temperature")
    rows = [
        [title, *(" / ".join(f"{frame.loc[(name, own, source), key]:.1f}" for own, key in shown) for source in SOURCES)]
        for name, title in TRAININGS.items()
    ]
    return markdown_table(["Training", *SOURCES.values()], rows)


def headline() -> str:
    """The README's table: corruptions with no calibrator, and other domains after the recipe's temperature."""
    corrupted, natural = views_results.scores(views_results.FAST[:2]), scores("ResNet-18")
    cifar = pd.DataFrame(
        {
            "own": views_results.column(corrupted, "accuracy", ["clean"]),
            "accuracy": views_results.column(corrupted, "accuracy", None),
            "ece": views_results.column(corrupted, "ece", None),
        }
    )
    rows = [["Corruptions", "Cross-entropy", *cifar.iloc[0]], ["", "The two lines", *cifar.iloc[1]]]
    shown = (True, "accuracy"), (False, "accuracy"), (False, "ece_after_temperature")
    for shift, name, title in (
        ("Another style, camera or laboratory", "ce", "Cross-entropy"),
        ("", "two_lines", "The two lines"),
        ("", "default", "The recipe"),
    ):
        rows.append([shift, title, *(cell(natural, name, *column) for column in shown)])
    header = ["Shift", "Training", "Unshifted accuracy", "Shifted accuracy", "Shifted ECE"]
    return markdown_table(header, rows, text_columns=2)


TABLES = {
    "headline": headline,
    "natural_cnn": lambda: means("ResNet-18"),
    "natural_cnn_sources": lambda: by_source("ResNet-18"),
    "natural_vit": lambda: means("ViT-Tiny"),
    "natural_vit_sources": lambda: by_source("ViT-Tiny"),
}
