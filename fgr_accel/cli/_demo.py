"""`fgr-accel demo`."""

from argparse import Namespace
from typing import Any


def register(commands: Any) -> None:
    parser = commands.add_parser("demo", help="train cross-entropy beside FGR on built-in digits; no download")
    parser.add_argument("--output", help="the run folder (default: one under runs/)")
    parser.set_defaults(run=run, shares_work=lambda _: True)


def run(arguments: Namespace) -> None:
    from fgr_accel.experiments import Config, run_experiment

    small = {"channels": [16, 32, 64, 128], "stem_width": 16, "output_stride": 8}
    run_experiment(Config(method=["ce", "fgr"], model_args=small, epochs=20, lr=3e-3, output=arguments.output))
    print("Digits show how it runs, not what it gains: the set is too small and easy. See docs/results.md.")
