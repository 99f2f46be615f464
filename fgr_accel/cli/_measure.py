"""`fgr-accel measure`."""

import json
import math
from argparse import Namespace
from typing import Any

from fgr_accel.cli._predictions_file import FILE_HELP, add_file_flags, load_predictions


def register(commands: Any) -> None:
    parser = commands.add_parser("measure", help="print the accuracy and calibration of a predictions file")
    parser.add_argument("predictions", metavar="PREDICTIONS", help=FILE_HELP)
    parser.add_argument("--against", metavar="BASELINE", help="also test the difference from this file, row by row")
    parser.add_argument("--bins", type=int, default=15, help="default: 15")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with fractions")
    add_file_flags(parser)
    parser.set_defaults(run=run)


def run(arguments: Namespace) -> None:
    from fgr_accel import report
    from fgr_accel._core.files import stamp
    from fgr_accel.metrics import Table

    predictions = load_predictions(arguments.predictions, arguments, quiet=arguments.json)
    table = Table.of(predictions, arguments.bins)
    table.warn_if_near_chance()
    comparison = None
    if arguments.against is not None:
        baseline = load_predictions(arguments.against, arguments, quiet=arguments.json)
        baseline_table = Table.of(baseline, arguments.bins)
        baseline_table.warn_if_near_chance()
        comparison = report.compare(table, baseline_table) | {"reading": baseline.reading}
    summary = report.summarise(predictions, table) | {"reading": predictions.reading}
    if arguments.json:
        if comparison is not None:
            summary["against"] = comparison
        print(json.dumps(_finite(summary | stamp("metrics")), indent=1))
        return
    parts = [report.markdown_table(*report.metric_table(summary)), report.verdict(summary)]
    if "domains" in summary:
        parts.append(report.markdown_table(*report.domain_table(summary)))
    if comparison is not None:
        parts.append(f"{arguments.predictions} minus {arguments.against}:")
        parts += [report.markdown_table(*report.difference_table(comparison)), report.describe_changes(comparison)]
    print(*parts, sep="\n\n")


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
