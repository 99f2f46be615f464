"""The `fgr-accel` command."""

import argparse
import importlib
from collections.abc import Sequence

from fgr_accel import __version__
from fgr_accel._core.messages import run_command
from fgr_accel._core.plugins import import_module
from fgr_accel.cli._commands import add_commands

_MODULES = {"report": "measure", "push": "publish", "export": "publish"}  # any other command has one of its name


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand.

    Args:
        argv: The arguments after `fgr-accel`. Default: those of the process.

    Returns:
        The exit status. Bad input gives one line on standard error and the status 1. `check` gives
        `Verdict.status`.
    """
    parser = argparse.ArgumentParser(prog="fgr-accel", description="Confidence that holds up when inputs shift.")
    parser.add_argument("--version", action="version", version=__version__)
    parser.set_defaults(imports=[], shares_work=lambda _: False)
    add_commands(parser.add_subparsers(required=True, metavar="COMMAND", dest="command"))
    arguments = parser.parse_args(argv)
    from fgr_accel._core.processes import Processes  # it imports torch

    # A launched script that calls this function does not thereby share the command among its processes.
    arguments.processes = Processes.of_launcher() if argv is None else Processes()
    arguments.status = 0  # `check` sets another
    return run_command(lambda: _run(arguments)) or arguments.status


def _run(arguments: argparse.Namespace) -> None:
    if not arguments.shares_work(arguments):
        if not arguments.processes.is_first:
            return
        arguments.processes = type(arguments.processes)()
    for name in arguments.imports:
        import_module(name)
    module = importlib.import_module(f"fgr_accel.cli._{_MODULES.get(arguments.command, arguments.command)}")
    import torch

    try:
        with arguments.processes.joined():
            getattr(module, f"run_{arguments.command}")(arguments)
    except torch.OutOfMemoryError:
        raise ValueError(
            f"The device ran out of memory with --batch-size {arguments.batch_size}. Lower that, or use --device cpu."
        ) from None
