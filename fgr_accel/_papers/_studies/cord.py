"""The CORD paper's tables, from stored predictions: each calibrator with and without CORD, by calibration-set size."""

import hashlib
import itertools
import statistics
import warnings
from pathlib import Path
from typing import Any

import pydantic
import torch
from matplotlib.figure import Figure

from fgr_accel import metrics
from fgr_accel._papers._gather import difference
from fgr_accel.calibrators import CORD, apply_to, create_calibrator, fit_on, full_scores, list_calibrators
from fgr_accel.experiments import title
from fgr_accel.predictions import Predictions
from fgr_accel.report import markdown_table

_MEASURES: dict[str, Any] = {
    "accuracy": metrics.accuracy,
    "ece": metrics.ece,
    "nll": metrics.nll,
    "brier": metrics.brier,
}


class Settings(pydantic.BaseModel, extra="forbid"):
    data: str = "logits"  # a predictions file, or a folder of them
    data_root: str | None = None
    files: str = "*"  # which of the folder's
    seed: list[int]  # one split into halves for each
    calibrators: list[str]
    shares: list[float]  # of the calibration half

    @pydantic.field_validator("calibrators")
    @classmethod
    def _known(cls, names: list[str]) -> list[str]:
        known = list_calibrators(needs_images=False)
        if not set(names) <= set(known):
            raise ValueError(f"choose from {', '.join(known)}")
        return names


def write_miniature(root: Path) -> None:
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(400, 3, generator=generator)
    labels = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
    Predictions(logits=2 * logits + torch.arange(3), labels=labels).save(root / "logits" / "made_up.safetensors")


def _files(settings: Settings) -> dict[str, Path]:
    path = Path(settings.data).expanduser()
    path = path if path.exists() else Path(settings.data_root or "", settings.data).expanduser()
    suffixes = (".npz", ".safetensors", ".parquet", ".csv")
    files = [path] if path.is_file() else sorted(f for f in path.glob(settings.files) if f.suffix.lower() in suffixes)
    if not files:
        raise ValueError(f"{path} is no predictions file and has none named {settings.files}. Give another --data.")
    return {file.name: file for file in files}


def jobs(settings: Settings) -> list[dict[str, Any]]:
    digests = {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in _files(settings).items()}
    grid = itertools.product(digests, settings.calibrators, settings.shares, settings.seed)
    return [
        {"file": f, "data": digests[f], "calibrator": c, "share": share, "seed": seed} for f, c, share, seed in grid
    ]


def run(settings: Settings, job: dict[str, Any]) -> dict[str, Any]:
    rows = Predictions.load(_files(settings)[job["file"]])
    if len(rows) * min(settings.shares) < 40:
        raise ValueError(
            f"{job['file']} has {len(rows)} rows, too few for a calibration set of 20 at the smallest share."
        )
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(job["seed"]))
    fitting, held = rows[order[: int(job["share"] * (len(rows) // 2))]], rows[order[len(rows) // 2 :]]
    with warnings.catch_warnings(action="ignore"):  # small sets lack classes, which is part of what is measured
        repaired: Any = fit_on(CORD(create_calibrator(job["calibrator"])), fitting)
    result = {key: value for key, value in job.items() if key != "data"}
    for side, calibrator in (("base", repaired.base), ("cord", repaired)):
        after: Any = apply_to(calibrator, held)
        result[side] = {name: f(after.logits, after.labels, from_logits=True) for name, f in _MEASURES.items()}
        result[side]["tpcr"] = float((after.logits.argmax(1) != full_scores(held)[0].argmax(1)).double().mean())
    return result


def _by_split(runs: list[dict[str, Any]], side: str, metric: str) -> dict[int, float]:
    unit = 1 if metric in ("nll", "brier") else 100
    seeds = {run["seed"] for run in runs}
    return {seed: unit * statistics.fmean(run[side][metric] for run in runs if run["seed"] == seed) for seed in seeds}


def _cells(runs: list[dict[str, Any]]) -> list[str]:
    def mean(side: str, metric: str) -> float:
        return statistics.fmean(_by_split(runs, side, metric).values())

    changes = [
        difference(_by_split(runs, "cord", m), _by_split(runs, "base", m), d)
        for m, d in zip(_MEASURES, (2, 2, 4, 4), strict=True)
    ]
    return [f"{mean('base', 'tpcr'):.2f} → {mean('cord', 'tpcr'):g}", f"{mean('base', 'ece'):.2f}", *changes]


def describe(record: dict[str, Any]) -> list[str]:
    runs, config = record["runs"], record["config"]
    full = [run for run in runs if run["share"] == max(config["shares"])]
    groups = [(title(name), [run for run in full if run["calibrator"] == name]) for name in config["calibrators"]]
    groups += [
        (Path(name).stem, [run for run in full if run["file"] == name])
        for name in dict.fromkeys(run["file"] for run in full)
    ]
    groups += [
        (f"{share:.0%} of the calibration rows", [run for run in runs if run["share"] == share])
        for share in config["shares"]
    ]
    header = [
        "Calibrator, file or size (means over the other two)",
        "TPCR %",
        "Base ECE %",
        "Δ accuracy %",
        "Δ ECE %",
        "Δ NLL",
        "Δ Brier",
    ]
    return [
        f"Each file is split into halves {len(config['seed'])} times. Δ is CORD minus its base on the held-out half, "
        "with a 95% t-interval over the splits. They overlap, so the intervals show only how much the split matters.",
        markdown_table(header, [[name, *_cells(own)] for name, own in groups if own]),
    ]


def figure(record: dict[str, Any]) -> Figure:
    result = Figure(figsize=(10.5, 3.8), layout="constrained")
    left, right = result.subplots(1, 2)
    for name in record["config"]["calibrators"]:
        own = [run for run in record["runs"] if run["calibrator"] == name]
        groups = {
            100 * share: [run for run in own if run["share"] == share]
            for share in sorted({run["share"] for run in own})
        }
        left.plot(
            list(groups),
            [100 * statistics.fmean(r["base"]["tpcr"] for r in g) for g in groups.values()],
            "o-",
            label=title(name),
        )
        right.plot(
            list(groups),
            [statistics.fmean(r["cord"]["brier"] - r["base"]["brier"] for r in g) for g in groups.values()],
            "o-",
        )
    left.set(ylabel="Predictions changed without CORD, %")
    right.set(ylabel="Brier score, with CORD − without")
    for ax in (left, right):
        ax.set_xlabel("Share of the calibration rows, %")
        ax.grid(alpha=0.3)
        ax.spines[["top", "right"]].set_visible(False)
    result.legend(loc="outside right center", frameon=False, fontsize="small")
    return result
