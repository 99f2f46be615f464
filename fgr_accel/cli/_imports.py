"""`--import`, for the commands that open a checkpoint."""

from typing import Any


def add_import_flag(parser: Any) -> None:
    """`main` imports the modules before it runs the command."""
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="first import this module, which defines your own calibrator or timm model; can be repeated",
    )
