"""`fgr-accel measure`."""

import json
import math
from argparse import Namespace
from typing import Any

from fgr_accel._core.files import stamp
from fgr_accel.predictions import Predictions

FILE_HELP = "safetensors, .npz, Parquet or CSV, with logits or probs, labels and, optionally, domains"


def register(commands: Any) -> None:
    parser = commands.add_parser("measure", help="print the accuracy and calibration of a predictions file")
    parser.add_argument("predictions", metavar="PREDICTIONS", help=FILE_HELP)
    parser.add_argument("--against", metavar="BASELINE", help="also test the difference from this file, row by row")
    parser.add_argument("--bins", type=int, default=15, help="default: 15")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with fractions")
    parser.set_defaults(run=run)


def run(arguments: Namespace) -> None:
    from fgr_accel.metrics import Table
    from fgr_accel.report import (
        compare,
        describe_changes,
        difference_table,
        domain_table,
        markdown_table,
        metric_table,
        summarise,
        verdict,
    )

    predictions, comparison = Predictions.load(arguments.predictions), None
    table = Table.of(predictions, arguments.bins)
    if arguments.against is not None:
        comparison = compare(table, Table.of(Predictions.load(arguments.against), arguments.bins))
    summary = summarise(predictions, table)
    if arguments.json:
        print(
            json.dumps(_finite(summary | ({"against": comparison} if comparison else {}) | stamp("metrics")), indent=1)
        )
        return
    parts = [markdown_table(*metric_table(summary)), verdict(summary)]
    if "domains" in summary:
        parts.append(markdown_table(*domain_table(summary)))
    if comparison is not None:
        differences = markdown_table(*difference_table(comparison))
        parts += [f"{arguments.predictions} minus {arguments.against}:", differences, describe_changes(comparison)]
    print(*parts, sep="\n\n")


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
