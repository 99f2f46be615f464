"""The tables about `adapt`, from the files that benchmarks/adapt wrote."""

import json
from pathlib import Path

import pandas as pd

from fgr_accel._core import text

RESULTS = Path(__file__).parent.parent / "results"
SCENES = {"resnet56": "ResNet-56", "cells": "Blood cells", "office": "Office-31", "vit": "ViT on PACS"}
KINDS = {"even": "Even", "skewed": "Skewed", "one class": "One class", "30% changed": "30% changed"}
WITHOUT_LABELS = {
    "0.1.0": "Version 0.1.0",
    "0.1.0, new predictions": "… `--no-keep-predictions`",
    "adapt": "`adapt`",
    "adapt, new predictions": "… `--no-keep-predictions`",
    "adapt, folded": "… `--fold`",
    "oracle": "Oracle temperature",
}
PEERS = {"pseudocal": "PseudoCal", "batch norm": "Batch-norm statistics", "tent": "Tent"}
WITH_LABELS = {"0.1.0, labels": "Version 0.1.0, 50 labels", "adapt, labels": "`adapt`, 50 labels"}


def markdown_table(header: list[str], rows: list[list], text_columns: int = 1) -> str:
    return text.markdown_table(header, [list(map(str, row)) for row in rows], text_columns)


def runs() -> pd.DataFrame:
    """One row for each run, with columns such as `tent.ece`."""
    return pd.json_normalize(json.loads((RESULTS / "adapt.json").read_text(encoding="utf-8")))


def changes(frame: pd.DataFrame, method: str, metric: str) -> pd.Series:
    """What the method adds to the metric in each run that it has. The metric "old.ece" is that of the old images."""
    return (frame[f"{method}.{metric}"] - frame[f"before.{metric}"]).dropna()


def by_scenario(frame: pd.DataFrame, values: pd.Series) -> pd.Series:
    return values.groupby([frame.scene, frame["shift"], frame.kind]).mean()


def signed(*values: float) -> str:
    return " / ".join(f"{round(value, 1) + 0.0:+.1f}".replace("-", "−") for value in values)


def by_scene(frame: pd.DataFrame) -> list[pd.DataFrame]:
    return [frame[frame.scene == scene] for scene in SCENES]


def adapt_harm() -> str:
    frame, rows = runs(), []
    for method, title in (WITHOUT_LABELS | WITH_LABELS).items():
        ece, accuracy = (changes(frame, method, metric) for metric in ("ece", "accuracy"))
        row = [title, len(ece), signed(ece.mean(), by_scenario(frame, ece).max(), ece.max())]
        rows.append([*row, signed(accuracy.mean(), by_scenario(frame, accuracy).min(), accuracy.min())])
    worst = "mean / worst scenario / worst run"
    return markdown_table(["Method", "Runs", f"Change of ECE: {worst}", f"Change of accuracy: {worst}"], rows)


def adapt_scenarios() -> str:
    frame, rows = runs(), []
    for scene, part in zip(SCENES.values(), by_scene(frame), strict=True):
        for kind, own in ((kind, part[part.kind == kind]) for kind in KINDS if (part.kind == kind).any()):
            row = [
                scene,
                KINDS[kind],
                len(own),
                *(f"{own[f'before.{name}'].mean():.1f}" for name in ("accuracy", "ece")),
            ]
            errors = [changes(own, method, "ece") for method in ("0.1.0", "adapt", "oracle")]
            rows.append(row + [signed(error.mean(), by_scenario(own, error).max()) for error in errors])
    headings = ["Model", "Traffic", "Runs", "Accuracy", "ECE", "Version 0.1.0", "`adapt`", "Oracle temperature"]
    return markdown_table(headings, rows, 2)


def adapt_removed() -> str:
    def removed(part: pd.DataFrame, method: str) -> str:
        return f"{changes(part, method, 'ece').sum() / changes(part, 'oracle', 'ece').sum():.0%}" if len(part) else ""

    frame = runs().query("kind == 'even'")
    is_collapsed = frame["before.commonest"] >= 50
    methods = ("0.1.0", "adapt", "adapt, folded")
    rows = [[WITHOUT_LABELS[method], *(removed(part, method) for part in by_scene(frame))] for method in methods]
    rows.append(
        ["Runs in which one class gets half the predictions", *(len(part) for part in by_scene(frame[is_collapsed]))]
    )
    rows.append(["`adapt` on those", *(removed(part, "adapt") for part in by_scene(frame[is_collapsed]))])
    rows.append(["`adapt` on the others", *(removed(part, "adapt") for part in by_scene(frame[~is_collapsed]))])
    return markdown_table(["Method", *SCENES.values()], rows)


def adapt_old_images() -> str:
    frame, rows = runs(), []
    for method, title in WITHOUT_LABELS.items():
        if method != "oracle":
            ece, accuracy = (by_scenario(frame, changes(frame, method, f"old.{name}")) for name in ("ece", "accuracy"))
            rows.append([title, signed(ece.mean(), ece.max()), signed(accuracy.mean(), accuracy.min())])
    return markdown_table(["Method", "Change of ECE: mean / worst", "Change of accuracy: mean / worst"], rows)


def adapt_estimate() -> str:
    rows = []
    for title, part in zip(SCENES.values(), by_scene(runs()), strict=True):
        truth = part["before.accuracy"]
        value, low, high = (part["before.estimate"].str[index] for index in range(3))
        row = [
            title,
            signed((value - truth).mean()),
            f"{(value - truth).abs().mean():.1f}",
            f"{(high - low).mean():.0f}",
        ]
        rows.append([*row, f"{(truth < low).mean():.0%}", f"{(truth > high).mean():.0%}"])
    headings = ["Model", "Mean error", "Mean absolute error", "Width of the range", "Truth below it", "Truth above it"]
    return markdown_table(headings, rows)


def adapt_peers() -> str:
    """On the runs that all methods have."""
    frame = runs().dropna(subset=[f"{method}.ece" for method in PEERS | WITH_LABELS])
    even, methods = frame[frame.kind == "even"], {"before": "No adaptation"} | WITHOUT_LABELS | PEERS | WITH_LABELS
    rows = [["Runs", *(len(part) for part in by_scene(even)), len(frame), len(frame)]]
    for method, title in methods.items():
        if method not in ("adapt, new predictions", "adapt, folded"):
            means = [
                f"{part[f'{method}.accuracy'].mean():.1f} / {part[f'{method}.ece'].mean():.1f}"
                for part in by_scene(even)
            ]
            rows.append(
                [
                    title,
                    *means,
                    signed(changes(frame, method, "accuracy").min()),
                    signed(changes(frame, method, "ece").max()),
                ]
            )
    return markdown_table(["Method", *SCENES.values(), "Worst change of accuracy", "Worst change of ECE"], rows)


def adapt_labels() -> str:
    frame, rows = runs().dropna(subset=[f"{method}.ece" for method in WITH_LABELS]), []
    for scene, part in zip(SCENES.values(), by_scene(frame), strict=True):
        for kind, own in ((kind, part[part.kind == kind]) for kind in KINDS if (part.kind == kind).any()):
            gains = [changes(own, method, "accuracy") for method in WITH_LABELS]
            row = [scene, KINDS[kind], len(own), f"{own['before.accuracy'].mean():.1f}"]
            row += [signed(gain.mean(), gain.min()) for gain in gains]
            rows.append(row + [f"{own[f'{method}.ece'].mean():.1f}" for method in WITH_LABELS])
    headings = [
        "Model",
        "Traffic",
        "Runs",
        "Accuracy",
        "Gain of 0.1.0",
        "Gain of `adapt`",
        "ECE of 0.1.0",
        "ECE of `adapt`",
    ]
    return markdown_table(headings, rows, 2)


def adapt_statements() -> str:
    frame, rows = runs().dropna(subset=["adapt, labels.stated"]), []
    for title, part in zip(SCENES.values(), by_scene(frame), strict=True):
        pairs = zip(part["adapt, labels.stated"], part["adapt, labels.accuracy"], strict=True)
        inside = sum(low <= accuracy <= high for (_, low, high), accuracy in pairs)
        loss, said = part["adapt, labels.old_loss"].dropna(), part["adapt, labels.stated_old_loss"].dropna()
        rows.append(
            [title, f"{inside} of {len(part)}", *(f"{one.mean():.0f}" for one in (loss, said, (said - loss).abs()))]
        )
    headings = ["Model", "Accuracy within its interval", "Loss on old images", "Its estimate", "Mean absolute error"]
    return markdown_table(headings, rows)


def adapt_cost() -> str:
    cost = json.loads((RESULTS / "adapt_cost.json").read_text(encoding="utf-8"))
    rows = [
        [name, f"{one['plain seconds']:.1f} s", f"{one['no labels']:.2f}×", f"{one['labels']:.1f}×"]
        for name, one in cost["times"].items()
    ]
    peaks = " and ".join(f"{peak:,} MiB after {int(count):,} images" for count, peak in cost["memory"].items())
    table = markdown_table(["Model", "Plain prediction", "`adapt`", "With 50 labels"], rows)
    return f"{table}\n\nWith a tiny network and labels, the process peaked at {peaks}."


TABLES = {name: table for name, table in globals().items() if name.startswith("adapt_")}
