"""`fgr-accel push`."""

from argparse import Namespace
from typing import Any

from fgr_accel.cli._imports import add_import_flag
from fgr_accel.hub import push_to_hub


def register(commands: Any) -> None:
    parser = commands.add_parser("push", help="send a calibrated checkpoint to the Hub in one commit")
    parser.add_argument("checkpoint", metavar="FOLDER")
    parser.add_argument("repo_id", metavar="OWNER/NAME")
    parser.add_argument("--public", action="store_true", help="make the repository public if it is new")
    add_import_flag(parser)
    parser.set_defaults(run=run)


def run(arguments: Namespace) -> None:
    print(push_to_hub(arguments.checkpoint, arguments.repo_id, private=not arguments.public))
