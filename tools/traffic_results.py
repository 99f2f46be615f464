"""The tables about `check` and `adapt`, from the file that benchmarks/traffic/score.py wrote."""

import json
from pathlib import Path

import pandas as pd

from fgr_accel._core.text import markdown_table

RESULTS = Path(__file__).parent.parent / "results" / "traffic.json"
GROUPS = {"tuned": "PACS, fine-tuned ResNet-18", "resnet50": "PACS, frozen ResNet-50", "dinov2": "PACS, frozen DINOv2"}
GROUPS["cifar10"] = "CIFAR-10, corruptions"
UNSHIFTED, CLASSES = "Unshifted, all models", {False: "even", True: "skewed"}


def stored() -> dict:
    return json.loads(RESULTS.read_text(encoding="utf-8"))


def rows() -> pd.DataFrame:
    frame = pd.DataFrame(row | {"model": name} for name, model in stored().items() for row in model["rows"])
    frame["models"] = frame.model.str.partition("-")[0].map(GROUPS)
    frame["group"] = pd.Categorical(frame.models.where(frame.set != "source", UNSHIFTED), [*GROUPS.values(), UNSHIFTED])
    return frame


def table(frame: pd.DataFrame, columns: dict[str, pd.Series], *, by_classes: bool = True) -> str:
    """Each column's mean in percent, for each group and, `by_classes`, for even and skewed classes."""
    keys = [frame.group, frame.skewed.map(CLASSES)] if by_classes else [frame.group]
    means = 100 * pd.DataFrame(columns).groupby(keys, observed=True).mean()
    cells = means.map(lambda value: "" if pd.isna(value) else f"{value:.1f}").reset_index().to_numpy().tolist()
    return markdown_table(["Test sets", *["Classes"] * by_classes, *columns], cells, len(keys))


def traffic_noticed() -> str:
    frame, alarms = rows(), pd.DataFrame({name: model["false_alarms"] for name, model in stored().items()}).T
    costly = frame[(frame.set != "source") & ~frame.skewed & (frame.source - frame.true > 0.05)]
    lines = []
    for key, title in GROUPS.items():
        own, noticed = alarms[alarms.index.str.startswith(key)], costly[costly.models == title].kind != "unchanged"
        if len(own):
            shares = [f"{100 * own[name].mean():.1f}" for name in ("even", "skewed_noticed", "skewed_images")]
            lines.append([title, shares[0], f"{noticed.sum()} of {len(noticed)}", *shares[1:]])
    header = ["Models", "False alarms, %", "Costly shifts noticed", "Skew noticed, %", "… taken for changed images, %"]
    return markdown_table(header, lines)


def traffic_estimates() -> str:
    frame = rows()
    titles = {"confidence": "Error of mean confidence", "atc": "ATC", "cot": "COT", "check": "`check`"}
    errors = {title: (frame[f"estimate:{key}"] - frame.true).abs() for key, title in titles.items()}
    return table(frame, {"True accuracy": frame.true, **errors, "Its bias": frame["estimate:check"] - frame.true})


def traffic_confidence() -> str:
    frame = rows()
    titles = {"temperature": "Temperature", "atc": "ATC", "cot": "COT", "adapt": "`adapt`"}
    titles |= {"adapt_labels": "… with 50 labels", "oracle": "Oracle"}
    return table(frame, {title: frame[f"ece:{key}"] for key, title in titles.items()})


def traffic_peers() -> str:
    frame = rows().dropna(subset="ece:pseudocal")
    titles = {"temperature": "Temperature", "shift_aware": "Shift-aware", "pseudocal": "PseudoCal", "atc": "ATC"}
    titles |= {"cot": "COT", "adapt": "`adapt`", "oracle": "Oracle"}
    return table(frame, {title: frame[f"ece:{key}"] for key, title in titles.items()}, by_classes=False)


def traffic_refit() -> str:
    frame = rows()
    titles = {"temperature": "before", "refit": "no labels", "refit_labels": "50 labels"}
    metrics = {"accuracy": "Accuracy", "ece": "ECE"}
    return table(
        frame, {f"{metrics[m]}: {title}": frame[f"{m}:{key}"] for m in metrics for key, title in titles.items()}
    )


def traffic_decisions() -> str:
    frame, lines = rows().dropna(subset="covered:old"), []
    for group, part in frame.groupby("group", observed=True):
        for key, title in (("old", "source"), ("new", "the new traffic")):
            accepted, right, covered = (part[f"{name}:{key}"].mean() for name in ("accepted", "right", "covered"))
            precision = f"{100 * right / accepted:.1f}" if accepted else ""
            lines.append([group, title, f"{100 * accepted:.1f}", precision, f"{100 * covered:.1f}"])
    return markdown_table(["Test sets", "Fitted on", "Accepted", "Precision", "Coverage"], lines, 2)


_FUNCTIONS = (traffic_noticed, traffic_estimates, traffic_confidence, traffic_peers, traffic_refit, traffic_decisions)
TABLES = {function.__name__: function for function in _FUNCTIONS}
