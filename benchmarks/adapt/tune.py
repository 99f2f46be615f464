"""Fits the weights `TRUST` of the accuracy estimate, on the development scenes alone.

    python benchmarks/adapt/tune.py DATA CACHE

The loss rewards a lower ECE under even classes, and punishes a rise of over 2 points in any run. PACS has few shifts,
so its runs are drawn twice, and each of its classes is tried as the only one.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from run import calibrated, opened, scores
from scenarios import DRAWS, Run, Shift, scenes, shift_names
from scipy.optimize import minimize

from fgr_accel.deployment._change import find_change
from fgr_accel.reference._changed import changed_images
from fgr_accel.reference._estimate import TRUST, estimate_accuracy

SCALES, WEIGHTS = torch.logspace(-1.6, 0, 13), {"pacs": 0.35, "resnet20": 0.65}


def runs_of(shift: Shift) -> list[Run]:
    runs = list(shift.runs())
    if shift.name.startswith("domain/"):
        rows = torch.arange(len(shift.scene.source.labels), len(shift.images.labels))
        singles = [(int(one), rows[shift.images.labels[rows] == one]) for one in shift.classes]
        runs += [Run("one class", (k + n) % DRAWS, own, own) for k, own in singles for n in (0, 1) if len(own) >= 60]
        shift.seed, shift.classes = shift.seed + 7, shift.classes.roll(1)
        runs += [run for run in shift.runs() if run.kind != "one class"]
    return runs


def trials(data: Path, cache: Path):
    """Each run's evidence, and its change of ECE for each mean confidence of the changed images."""
    for scene in (opened(name, data, cache) for name in scenes.DEVELOPMENT):
        for shift in (Shift(scene, name, data, cache) for name in shift_names(scene)):
            for run in runs_of(shift):
                model = calibrated(scene.name, data, cache, run.draw)
                reference, parts = model.reference, (shift.sample[run.adapted], shift.sample[run.scored])
                traffic, scored = (replace(part, log_probs=model.calibrator(part.log_probs)) for part in parts)
                change = find_change(reference, traffic)
                found = estimate_accuracy(
                    reference.statistics, reference.familiarity, traffic, change.kind, change.shares
                )
                if found.evidence is not None:
                    changed = changed_images(reference.familiarity, found.direction, scored.recorded)[:, None]
                    errors = [
                        scores(scored.log_probs * scale.where(changed, 1), scored.labels)["ece"] for scale in SCALES
                    ]
                    confidences = (traffic.log_probs[found.changed] * SCALES[:, None, None]).softmax(2).amax(2).mean(1)
                    yield scene.name, run.kind, found.evidence, confidences.numpy(), np.array(errors) - errors[-1]


if __name__ == "__main__":
    with torch.no_grad():
        frame = pd.DataFrame(trials(*map(Path, sys.argv[1:])), columns=["scene", "kind", "evidence", "x", "y"])
    signs = np.array([evidence.signs for evidence in frame.evidence])
    weights = frame.scene.map(WEIGHTS) / frame.groupby("scene").kind.transform("size")

    def trust(point):
        """The search runs on standardised signs."""
        slopes = point[1:] / signs.std(0)
        return (point[0] - slopes @ signs.mean(0), *slopes)

    def changes(values):
        return np.array([np.interp(row.evidence.accuracy(values), row.x, row.y) for row in frame.itertuples()])

    def loss(point):
        change = changes(trust(point))
        return (
            weights @ (4 * change * (frame.kind == "even") + 15 * np.maximum(change - 2, 0) ** 1.5)
            + 0.03 * point[1:] @ point[1:]
        )

    found = trust(minimize(loss, [-2, 0, 0, 0, 0], options={"maxiter": 40, "eps": 1e-3}).x)
    for name, values in (("in use", TRUST), ("fitted", found)):
        print(name, np.round(values, 1))
        print(frame.assign(change=changes(values)).groupby(["scene", "kind"]).change.agg(["mean", "max"]).round(1))
