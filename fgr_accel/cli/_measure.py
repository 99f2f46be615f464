"""`fgr-accel measure`."""

import json
import math
from argparse import Namespace
from typing import Any

from fgr_accel.cli._scoring import load_sources


def run(arguments: Namespace) -> None:
    from fgr_accel._core.files import stamp
    from fgr_accel.metrics._table import Table
    from fgr_accel.predictions._predictions import binary_if_two_classes
    from fgr_accel.report._findings import findings
    from fgr_accel.report._markdown import markdown_table, printable
    from fgr_accel.report._risk_summary import curve_table, label_table
    from fgr_accel.report._summary import (
        compare,
        describe_changes,
        difference_table,
        domain_table,
        metric_table,
        summarise,
        verdict,
    )

    sources = [source for source in (arguments.predictions, arguments.against) if source is not None]
    predictions, *others = (scored.served for scored in load_sources(sources, arguments, quiet=arguments.json))
    if not arguments.processes.is_first:
        return
    predictions, *others = map(binary_if_two_classes, [predictions, *others])
    table = Table.of(predictions, arguments.bins)
    table.warn_if_near_chance()
    comparison = None
    if others:
        (baseline,) = others
        baseline_table = Table.of(baseline, arguments.bins)
        baseline_table.warn_if_near_chance()
        comparison = compare(table, baseline_table) | {"reading": baseline.reading}
    summary = summarise(predictions, table) | {"reading": predictions.reading}
    if arguments.json:
        if comparison is not None:
            summary["against"] = comparison
        print(json.dumps(_finite(summary | stamp("metrics")), indent=1))
        return
    parts = []
    if table.task != "multiclass":
        details = label_table(summary) if table.task == "multilabel" else curve_table(summary)
        parts += ["\n".join(map(printable, findings(table, summary))), markdown_table(*details)]
        parts.append(markdown_table(*metric_table(summary, of_risks=True)))
    if table.task == "binary":
        parts.append("The rest is about the top class alone, whose errors can be small while the risk is far off.")
    if table.task != "multilabel":
        parts += [markdown_table(*metric_table(summary)), verdict(summary)]
    if summary.get("nll") == math.inf:
        parts.append("The NLL is infinite because some true class has a probability of 0, perhaps from rounding.")
    if "domains" in summary:
        parts.append(markdown_table(*domain_table(summary)))
    if comparison is not None:
        parts.append(f"{arguments.predictions} minus {arguments.against}:")
        parts += [markdown_table(*difference_table(comparison)), describe_changes(comparison)]
    print(*parts, sep="\n\n")


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
