"""The CORD paper's tables, from stored predictions: each calibrator with and without CORD, by calibration-set size."""

import hashlib
import itertools
import warnings
from pathlib import Path
from typing import Any

import pandas as pd
import pydantic
import torch
from matplotlib.figure import Figure

from fgr_accel import metrics
from fgr_accel._core.text import markdown_table
from fgr_accel.calibrators import CORD, create_calibrator
from fgr_accel.calibrators._registry import calibrator_info
from fgr_accel.calibrators._validation import apply_to, fit_on, full_scores
from fgr_accel.experiments._post_hoc_methods import post_hoc_title
from fgr_accel.experiments._results import scale_of
from fgr_accel.experiments._sweeps._gather import difference
from fgr_accel.predictions import Predictions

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
        for name in names:
            calibrator_info(name).with_cord()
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
    found = []
    for file, name, share, seed in grid:
        found.append({"file": file, "data": digests[file], "calibrator": name, "share": share, "seed": seed})
        if source := calibrator_info(name).source_digest:
            found[-1]["source"] = source
    return found


def run(settings: Settings, job: dict[str, Any]) -> dict[str, Any]:
    rows = Predictions.load(_files(settings)[job["file"]])
    if len(rows) * min(settings.shares) < 40:
        raise ValueError(
            f"{job['file']} has {len(rows)} samples, too few for a calibration set of 20 at the smallest share."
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


def _summary(jobs: Any) -> list[str]:
    by_split = jobs.groupby("seed").mean(numeric_only=True)
    changes = [
        difference(scale_of(name) * by_split[f"cord.{name}"], scale_of(name) * by_split[f"base.{name}"], digits)
        for name, digits in zip(_MEASURES, (2, 2, 4, 4), strict=True)
    ]
    percent = (100 * by_split).mean()
    return [f"{percent['base.tpcr']:.2f} → {percent['cord.tpcr']:g}", f"{percent['base.ece']:.2f}", *changes]


def describe(record: dict[str, Any]) -> list[str]:
    config = record["config"]
    if not record["runs"]:
        return []
    jobs = pd.json_normalize(record["runs"])  # with columns such as "base.ece" and "cord.ece"
    full = jobs[jobs.share == max(config["shares"])]
    groups = [(post_hoc_title(name), part) for name, part in full.groupby("calibrator", sort=False)]
    groups += [(Path(name).stem, part) for name, part in full.groupby("file", sort=False)]
    groups += [(f"{share:.0%} of the calibration samples", part) for share, part in jobs.groupby("share", sort=False)]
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
        markdown_table(header, [[name, *_summary(part)] for name, part in groups]),
    ]


def figure(record: dict[str, Any]) -> Figure:
    result = Figure(figsize=(10.5, 3.8), layout="constrained")
    left, right = result.subplots(1, 2)
    for name, jobs in pd.json_normalize(record["runs"]).groupby("calibrator", sort=False):
        means = jobs.groupby("share").mean(numeric_only=True)
        left.plot(100 * means.index, 100 * means["base.tpcr"], "o-", label=post_hoc_title(name))
        right.plot(100 * means.index, means["cord.brier"] - means["base.brier"], "o-")
    left.set(ylabel="Predictions changed without CORD, %")
    right.set(ylabel="Brier score, with CORD − without")
    for ax in (left, right):
        ax.set_xlabel("Share of the calibration samples, %")
        ax.grid(alpha=0.3)
        ax.spines[["top", "right"]].set_visible(False)
    result.legend(loc="outside right center", frameon=False, fontsize="small")
    return result
