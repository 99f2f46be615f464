"""The tables about `check`, from the file that benchmarks/traffic/score.py wrote."""

import json
from pathlib import Path

import pandas as pd

from fgr_accel._core.text import markdown_table

RESULTS = Path(__file__).parent.parent / "results" / "traffic.json"
METHODS = {
    "check": "`check`",
    "means": "Means only",
    "softmax": "Max. softmax",
    "energy": "Energy",
    "mahalanobis": "Mahalanobis",
    "mmd": "MMD",
}
HELD_OUT = {"resnet56": "ResNet-56", "cells": "Blood cells", "office": "Office-31", "vit": "ViT-Tiny"}
SCENES = HELD_OUT | {"pacs": "PACS (development)", "resnet20": "ResNet-20 (development)"}
KINDS = {"domain": "new domains", "unknown": "unknown objects", "corruption": "corruptions"}


def rows() -> pd.DataFrame:
    """A row for each scene, method and set. `mixed` is the percentage of the set in the traffic, or 0 for it alone."""
    frame = pd.DataFrame(
        row | {"scene": scene, "method": method, "name": name}
        for scene, methods in json.loads(RESULTS.read_text(encoding="utf-8")).items()
        for method, sets in methods.items()
        for name, row in sets.items()
    )
    frame["mixed"] = frame.name.str.extract(r"@(\d+)")[0].fillna("0").astype(int)
    frame["kind"] = frame.name.str.replace(r"^(?!domain|unknown).*/.*", "corruption", regex=True).str.split("/").str[0]
    return frame


def _percentages(frame: pd.DataFrame, metric: str) -> list[str]:
    """Each method's mean, in which each scene counts the same."""
    means = frame.groupby(["method", "scene"])[metric].mean().groupby("method").mean().reindex(list(METHODS))
    return ["" if pd.isna(value) else f"{100 * value:.1f}" for value in means]


def traffic_summary() -> str:
    frame = rows().query("scene in @HELD_OUT")
    whole, mixed = frame[frame.kind.isin(KINDS) & (frame.mixed == 0)], frame[frame.mixed.isin([10, 20])]
    lines = [
        ("False alarms on unchanged traffic", frame[frame.kind == "unchanged"], "alarm"),
        ("Skewed classes taken for changed images", frame[frame.kind == "skewed"], "images"),
        *(
            (f"Seen: {part}% {title}", mixed[(mixed.kind == kind) & (mixed.mixed == part)], "alarm")
            for part in (20, 10)
            for kind, title in KINDS.items()
        ),
        ("Error of the changed fraction, new domains", frame[frame.kind == "domain"], "share_error"),
        ("Mixtures with a precision over 3 points short", mixed, "broken"),
        ("Mixtures that are that short and raise no alarm", mixed, "broken_unseen"),
        ("Mixtures that raise no alarm", mixed.assign(unseen=1 - mixed.alarm), "unseen"),
        ("Ordinary images accepted", frame[frame.kind == "source"], "accepted"),
        *((f"Accepted and wrong: {title}", whole[whole.kind == kind], "wrong") for kind, title in KINDS.items()),
        ("Mean AUROC of single images", whole, "auroc"),
    ]
    cells = [[title, *_percentages(part, metric)] for title, part, metric in lines]
    return markdown_table(["Percent", *METHODS.values()], cells)


def traffic_scenes() -> str:
    frame, cells = rows(), []
    for scene, title in SCENES.items():
        for kind, name in KINDS.items():
            if len(part := frame[(frame.scene == scene) & (frame.kind == kind)]):
                own = [_percentages(part[part.mixed == mixed], "alarm")[0] for mixed in (20, 10)]
                auroc, wrong = (_percentages(part, metric) for metric in ("auroc", "wrong"))
                best = max(filter(None, auroc[1:]), key=float)
                cells.append([title, name.capitalize(), *own, auroc[0], best, f"{wrong[1]} → {wrong[0]}"])
    header = ["Model", "Shift", "A fifth seen", "A tenth seen", "AUROC", "Best other AUROC", "Accepted and wrong"]
    return markdown_table(header, cells, 2)


def traffic_ordinary() -> str:
    frame, cells = rows(), []
    for scene, title in SCENES.items():
        source, *others = (
            frame[(frame.scene == scene) & (frame.kind == kind)] for kind in ("source", "unchanged", "skewed")
        )
        alarms = [_percentages(part, metric)[0] for part, metric in zip(others, ("alarm", "images"), strict=True)]
        accepted = _percentages(source, "accepted")
        cells.append([title, _percentages(source, "accuracy")[0], *alarms, f"{accepted[1]} → {accepted[0]}"])
    return markdown_table(["Model", "Accuracy", "False alarms", "Skew taken for changed images", "Accepted"], cells)


TABLES = {function.__name__: function for function in (traffic_summary, traffic_scenes, traffic_ordinary)}
