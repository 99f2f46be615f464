"""The metrics that a checkpoint's card is drawn from."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from fgr_accel._core.files import read_json
from fgr_accel.calibrators import Calibrator
from fgr_accel.hub._layout import RESULTS
from fgr_accel.metrics import METRICS, Table, count_changes, measure, measure_domains, metrics_shown_in
from fgr_accel.predictions import Predictions

SHOWN = tuple(info.name for info in metrics_shown_in("card"))


class Evaluation(NamedTuple):
    """The same held-out rows without and with the calibrator."""

    before: Predictions
    after: Predictions
    data: str
    cross_validated: bool = False

    def groups(self) -> dict[str, tuple[Predictions, Predictions, bool]]:
        """Each group's rows, and whether its metrics are means over domains. Clean and shifted are never pooled."""
        domains = self.before.domains
        if domains is None or len(set(domains.tolist())) == 1:
            return {"all": (self.before, self.after, False)}
        clean = domains.astype(str) == "clean"
        if not clean.any():
            return {"pooled": (self.before, self.after, False), "mean of domains": (self.before, self.after, True)}
        return {
            "clean": (self.before[clean], self.after[clean], False),
            "mean of shifts": (self.before[~clean], self.after[~clean], True),
        }

    def figures(self) -> dict[str, Any]:
        groups = {}
        for name, (*sides, averaged) in self.groups().items():
            old, new = (Table.of(side) for side in sides)
            before, after = (measure_domains(side)["mean"] if averaged else measure(side) for side in sides)
            groups[name] = {
                "rows": len(old.label),
                "before": {key: before[key] if math.isfinite(before[key]) else None for key in SHOWN},
                "after": {key: after[key] if math.isfinite(after[key]) else None for key in SHOWN},
                **count_changes(old.prediction, new.prediction, old.label),
            }
        return {"data": self.data, "cross_validated": self.cross_validated, "groups": groups}

    def draw(self, path: Path) -> None:
        from matplotlib.figure import Figure

        from fgr_accel.report import plot_reliability

        groups = {name: sides for name, sides in self.groups().items() if name != "mean of domains"}
        figure = Figure(figsize=(4.4 * len(groups), 4.4), layout="constrained")
        for ax, (name, (before, after, _)) in zip(
            figure.subplots(1, len(groups), squeeze=False)[0], groups.items(), strict=True
        ):
            plot_reliability(before, ax=ax, label="Uncalibrated", color="C1")
            plot_reliability(after, ax=ax, label="Calibrated", color="C0")
            ax.set_title({"clean": "Clean images", "mean of shifts": "Shifted images, pooled"}.get(name, ""))
        figure.savefig(path, dpi=110)


def results_table(figures: dict[str, Any]) -> str:
    from fgr_accel.report import markdown_table, show

    rows = [
        [
            name,
            title,
            # JSON has no infinity, so an infinite NLL is stored as None.
            *(show(key, math.inf if group[side][key] is None else group[side][key]) for key in SHOWN),
            f"{group['tpcr']:.2%}" if side == "after" else "",
        ]
        for name, group in figures["groups"].items()
        for side, title in (("before", "uncalibrated"), ("after", "calibrated"))
    ]
    return markdown_table(["Rows", "Output", *(METRICS[key].title for key in SHOWN), "TPCR"], rows, text_columns=2)


def subject(calibrator: Calibrator, weights: str) -> str:
    """A digest of what the metrics are about, so that they are dropped once either part has changed."""
    digest = hashlib.sha256(json.dumps([calibrator.kind, calibrator.settings, weights], sort_keys=True).encode())
    for _, tensor in sorted(calibrator.state_dict().items()):
        digest.update(tensor.cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()


def stored_results(folder: Path | None, about: str) -> dict[str, Any] | None:
    if folder is None or not (folder / RESULTS).is_file():
        return None
    results = read_json(folder / RESULTS, "calibration")
    return results if results.get("subject") == about else None
