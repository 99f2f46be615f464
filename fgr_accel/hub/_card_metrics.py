"""The metrics that a checkpoint's card is drawn from."""

import functools
import io
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from fgr_accel._core.text import markdown_table
from fgr_accel.calibrators import Calibrator
from fgr_accel.calibrators._validation import apply_to, was_fitted_on
from fgr_accel.metrics import measure_domains
from fgr_accel.metrics._intervals import table_interval
from fgr_accel.metrics._measure import measure_table
from fgr_accel.metrics._registry import METRICS, MetricInfo, metrics_shown_in
from fgr_accel.metrics._table import Table
from fgr_accel.metrics._tpcr import count_changes
from fgr_accel.predictions import Predictions
from fgr_accel.predictions._predictions import binary_if_two_classes

_SHOWN = metrics_shown_in("card")


@dataclass
class Evaluation:
    """The same held-out samples without and with the calibrator."""

    before: Predictions
    after: Predictions
    data: str
    cross_validated: bool = False

    @classmethod
    def of(
        cls, given: Predictions | tuple[Predictions, Predictions] | None, calibrator: Calibrator, data: str
    ) -> Self | None:
        """From the model's predictions, or a pair with the calibrated ones, less any that fitted the calibrator."""
        if given is None:
            return None
        before, after = (given, apply_to(calibrator, given)) if isinstance(given, Predictions) else given
        fitted = was_fitted_on(calibrator, before)
        if not fitted.any():
            return cls(before, after, data)
        warnings.warn(
            f"The calibrator was fitted on {fitted.sum():,} of the {len(before):,} samples of evaluation=, so the card "
            f"{'has no results' if fitted.all() else 'leaves them out'}. Evaluate on images that fitted nothing.",
            stacklevel=3,
        )
        return None if fitted.all() else cls(before[~fitted], after[~fitted], data)

    def groups(self) -> dict[str, tuple[Predictions, Predictions, bool]]:
        """Each group's samples, and whether its metrics are means over domains. Clean and shifted are never pooled."""
        before, after = binary_if_two_classes(self.before), binary_if_two_classes(self.after)
        domains = before.domains
        if domains is None or len(set(domains.tolist())) == 1:
            return {"all": (before, after, False)}
        clean = domains.astype(str) == "clean"
        if not clean.any():
            return {"pooled": (before, after, False), "mean of domains": (before, after, True)}
        return {
            "clean": (before[clean], after[clean], False),
            "mean of shifts": (before[~clean], after[~clean], True),
        }

    @functools.cached_property
    def metrics(self) -> dict[str, Any]:
        """What calibration.json stores under "evaluation"."""
        from fgr_accel.report._findings import judge  # the package loads matplotlib

        groups = {}
        for name, (*sides, averaged) in self.groups().items():
            old, new = (Table.of(side) for side in sides)
            shown = [info.name for info in _SHOWN if info.applies_to(old)]
            group: dict[str, Any] = {"rows": len(old.label)}
            for key, side, table in zip(("before", "after"), sides, (old, new), strict=True):
                values = measure_domains(side, names=shown)["mean"] if averaged else measure_table(table, shown)
                group[key] = {metric: _or_none(values[metric]) for metric in shown}
                if table.task != "multiclass" and not averaged:
                    ends = {m: table_interval(table, m)[1:] for m in shown if METRICS[m].of_risks}
                    group[f"intervals_{key}"] = {m: list(map(_or_none, pair)) for m, pair in ends.items()}
                    group[f"finding_{key}"] = judge(table).sentence
            if new.task == "multiclass" and name in ("all", "clean"):
                group["finding_after"] = judge(new).sentence
            groups[name] = group | count_changes(old.prediction, new.prediction, old.label)
        return {"data": self.data, "cross_validated": self.cross_validated, "groups": groups}

    def diagram(self) -> bytes:
        """The reliability diagram, as a PNG."""
        from matplotlib.figure import Figure

        from fgr_accel.report._plots import diagram_bins, plot_reliability

        groups = {name: sides for name, sides in self.groups().items() if name != "mean of domains"}
        figure = Figure(figsize=(4.4 * len(groups), 4.4), layout="constrained")
        for ax, (name, (before, after, _)) in zip(
            figure.subplots(1, len(groups), squeeze=False)[0], groups.items(), strict=True
        ):
            plot_reliability(before, ax=ax, label="Uncalibrated", color="C1", bins=diagram_bins(len(before)))
            plot_reliability(after, ax=ax, label="Calibrated", color="C0", bins=diagram_bins(len(after)))
            ax.set_title({"clean": "Clean images", "mean of shifts": "Shifted images, pooled"}.get(name, ""))
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=110)
        return buffer.getvalue()


def _or_none(value: float) -> float | None:
    return value if math.isfinite(value) else None


def results_table(metrics: dict[str, Any], as_text: Callable[[str], str] = str) -> str:
    """Markdown, which leads with the risk where there is one. `as_text` escapes the sentences that name a class."""
    groups, parts = metrics["groups"], []
    for name, group in groups.items():
        if "mean_risk" in group["before"]:
            parts += _risk_results(group, "Metric" if len(groups) == 1 else f"Metric ({name})", as_text)
    shown = [info for info in _SHOWN if not info.of_risks and info.name in next(iter(groups.values()))["before"]]
    rows = [
        [name, title, *(_show(info, group[side]) for info in shown), f"{group['tpcr']:.2%}" if side == "after" else ""]
        for name, group in groups.items()
        for side, title in (("before", "uncalibrated"), ("after", "calibrated"))
    ]
    if shown:
        parts += ["For the top class:"] if parts else []
        parts.append(
            markdown_table(["Samples", "Output", *(info.title for info in shown), "TPCR"], rows, text_columns=2)
        )
    for name, group in groups.items():
        if "finding_after" in group and "mean_risk" not in group["before"]:
            where = "" if len(groups) == 1 else f", on {name} images"
            parts.append(f"With the calibrator{where}: {as_text(group['finding_after'])}")
    return "\n\n".join(parts)


def _show(info: MetricInfo, values: dict[str, Any]) -> str:
    """JSON has no infinity, so an infinite NLL is stored as None."""
    return info.format(math.inf if values[info.name] is None and info.name.endswith("nll") else values[info.name])


def _risk_results(group: dict[str, Any], title: str, as_text: Callable[[str], str]) -> list[str]:
    rows = []
    for info in (info for info in _SHOWN if info.of_risks):
        rows.append([info.title])
        for side in ("before", "after"):
            ends = group.get(f"intervals_{side}", {}).get(info.name, [None])
            rows[-1] += [_show(info, group[side]), "" if None in ends else info.format_range(ends)]
    findings = [
        f"{word} the calibrator: {as_text(group[key])}"
        for word, key in (("Without", "finding_before"), ("With", "finding_after"))
        if key in group
    ]
    return [*findings, markdown_table([title, "Uncalibrated", "95% interval", "Calibrated", "95% interval"], rows)]
