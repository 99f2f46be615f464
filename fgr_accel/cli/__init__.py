"""The `fgr-accel` command."""

import argparse
import sys
import warnings
from collections.abc import Sequence

from fgr_accel import __version__
from fgr_accel.cli import _calibrate, _demo, _measure, _predict, _push, _report


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand. Bad input gives one line on standard error and the exit status 1."""
    parser = argparse.ArgumentParser(prog="fgr-accel", description="Confidence that holds up when inputs shift.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (_demo, _measure, _report, _calibrate, _predict, _push):
        module.register(commands)
    arguments = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            arguments.run(arguments)
    except (ValueError, OSError) as error:
        print(f"error: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    return 0
