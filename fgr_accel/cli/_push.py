"""`fgr-accel push`."""

from argparse import Namespace

from fgr_accel.hub import push_to_hub


def run(arguments: Namespace) -> None:
    print(push_to_hub(arguments.checkpoint, arguments.repo_id, private=not arguments.public))
