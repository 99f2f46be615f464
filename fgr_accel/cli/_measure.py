"""`fgr-accel measure`."""

from argparse import Namespace

from fgr_accel.cli._scoring import load_sources


def run(arguments: Namespace) -> None:
    from fgr_accel.report._summary import measure_json, measure_text

    sources = [source for source in (arguments.predictions, arguments.against) if source is not None]
    models = [scored.served for scored in load_sources(sources, arguments, quiet=arguments.json)]
    if arguments.processes.is_first and arguments.json:
        print(measure_json(*models, bins=arguments.bins))
    elif arguments.processes.is_first:
        print(measure_text(*models, bins=arguments.bins, names=sources))
