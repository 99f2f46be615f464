"""`fgr-accel report`."""

import os
from argparse import Namespace
from pathlib import Path

from fgr_accel.cli._scoring import load_sources


def run(arguments: Namespace) -> None:
    from fgr_accel.report import write_report

    if Path(arguments.out).suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--out must end in .html, so that no other file is replaced; got {arguments.out}.")
    paths = [Path(path).absolute() for path in arguments.predictions]
    common = os.path.commonpath([path.parent for path in paths])
    names = arguments.names or [str(path.relative_to(common)) for path in paths]
    if not len(set(names)) == len(names) == len(paths):
        raise ValueError("Each file needs a name of its own. Give no file twice, or one --names entry for each.")
    models = {}
    for name, scored in zip(names, load_sources(arguments.predictions, arguments), strict=True):
        if scored.uncalibrated is not None and len(names) == 1:
            models[f"{name}, uncalibrated"] = scored.uncalibrated
        models[name] = scored.served
    if arguments.processes.is_first:
        write_report(models, arguments.out, bins=arguments.bins)
        print(f"Wrote {arguments.out}")
