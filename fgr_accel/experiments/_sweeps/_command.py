"""`recipes/reproduce.py`: runs an experiment's methods, seeds and domains, and writes its table and plot."""

import argparse
import os
import shlex
import subprocess
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from accelerate import PartialState

from fgr_accel._core.files import StrPath, read_json, write_json
from fgr_accel._core.messages import encodable
from fgr_accel.data._catalogue import write_miniature
from fgr_accel.data._tables import data_name
from fgr_accel.experiments import _flags
from fgr_accel.experiments._config import Config, keys_where
from fgr_accel.experiments._identity import digest, versions
from fgr_accel.experiments._sweeps._plan import NOT_IN_SWEEPS, STUDIES, Plan, Reproduce, Study, slurm_shard
from fgr_accel.experiments._sweeps._report import write_report

_NOT_IN_REPORT_NAMES = (keys_where(affects="neither") - {"method", "seed"}) | {"frost"}


def reproduce(configs: StrPath, argv: Sequence[str] | None = None, description: str | None = None) -> Path:
    """Run the command line of `recipes/reproduce.py`: train what is not finished, and write the table and the plot.

    A training is stored under a hash of the settings and data that bear on it. So a changed setting retrains only what
    it affects, and new test shifts retrain nothing. The epochs before FGR starts are trained once for all methods and
    scan values that have them in common, and on a CPU give the same weights as without sharing. Experiments with one
    `--output` share too. Runs with common epochs go to one worker, so a scan has work for as many workers as it has
    seeds.

    Any flag of the recipe overrides the file, and `--epochs` moves the milestones and FGR's start in proportion. A
    file's top-level keys are the paper scale, and `extends` names a file to start from, relative to its own. At
    `--scale small`, that file's `small` section overrides your top-level keys, except `method` and `seed`.
    `colored_mnist` and `cord` take only `--data`, `--data-root` and `--seed`. The smoke scale has a miniature of the
    data, a tiny network and two epochs; its metrics mean nothing.

    Args:
        configs: The folder with the experiments' YAML files.
        argv: The arguments, such as `["cifar10", "--scale", "smoke"]`. Default: those of the process.
        description: The text at the top of `--help`.

    Returns:
        The folder with results.md, results.png and results.json.
    """
    argv = sys.argv[1:] if argv is None else list(argv)
    files = {file.stem: file for file in sorted(Path(configs).glob("*.yaml"))}
    names = [name for name, file in files.items() if b"reproduce:" in file.read_bytes()]
    parser = _flags.new_parser(description, "%(prog)s EXPERIMENT --scale paper|small|smoke [--KEY VALUE ...]")
    parser.add_argument("experiment", help=f"one of {', '.join(names)}; a config file; or a results.json to draw again")
    parser.add_argument("--scale", choices=["paper", "small", "smoke"], default=None, help="smoke makes its own data")
    parser.add_argument("--output", default="runs/reproduce", help="one folder can serve all experiments (%(default)s)")
    parser.add_argument("--gpus", nargs="+", default=[], metavar="ID", help="split the runs over these GPUs")
    parser.add_argument("--shard", nargs=2, type=int, default=None, metavar=("I", "N"), help="do part I (from 0) of N")
    parser.add_argument("--table", action="store_true", default=False, help="train nothing; report what is finished")
    _flags.add_flags(parser, set(Config.model_fields) - NOT_IN_SWEEPS)
    arguments, flags = _flags.parse(parser, argv)

    source = Path(arguments.experiment)
    if arguments.experiment not in files and (source / "results.json").is_file():
        source /= "results.json"
    if source.suffix == ".json":
        text = write_report(read_json(source, "sweep"), source.with_suffix(""))
        print(encodable(f"{text}\nThe table and the plot are beside {source}"))
        return source.parent
    source = files.get(arguments.experiment, source)
    if not source.is_file():
        parser.error(f"there is no experiment {arguments.experiment!r}; choose one of {', '.join(names)}")
    if arguments.scale is None:
        parser.error("choose --scale: paper takes GPU days, small an hour or so on a CPU, and smoke seconds")
    with _flags.explained(parser):
        stored = _flags.read_settings(source)
        if "reproduce" not in stored:
            parser.error(f"{source} has no reproduce section; run it with train_fgr.py")
        _flags.refuse_unasked_code(stored, flags, arguments.modules)
        output = Path(arguments.output).expanduser()
        study = STUDIES.get(stored["reproduce"].get("study", "")) if isinstance(stored["reproduce"], dict) else None
        if arguments.scale == "smoke" and not {"data", "data_root"} & set(flags):
            stored["data_root"] = str(output / "miniatures")
            if study is None:
                write_miniature(stored.get("data", ""), output / "miniatures")
            else:
                study.write_miniature(output / "miniatures")
        plan = Plan.of(stored, arguments.scale, flags) if study is None else Study(stored, arguments.scale, flags)
    index, count = arguments.shard or slurm_shard()
    if not 0 <= index < count:
        parser.error("--shard I N needs 0 <= I < N")

    if arguments.gpus and not arguments.table:
        _launch(argv, arguments.gpus, index, count)
    with warnings.catch_warnings():
        if arguments.scale == "smoke":
            warnings.simplefilter("ignore", UserWarning)  # of course the models are poor
        shard = None if arguments.gpus or arguments.table else (index, count)
        found = plan.work(shard, output)
    changes = {key: value for key, value in flags.items() if key not in _NOT_IN_REPORT_NAMES}
    suffix = f"-{digest(changes)[:6]}" if changes else ""
    folder = output / f"{source.stem}-{arguments.scale}{suffix}"
    if arguments.table and not found["runs"]:
        raise ValueError(f"No run with these settings is finished in {output}. Leave out --table to train.")
    if PartialState().is_main_process:
        name = arguments.experiment if arguments.experiment in files else source.name
        record = _record(plan.section, name, arguments, flags, found)
        write_json(folder / "results.json", "sweep", record, indent=None)
        print(encodable(f"\n{write_report(record, folder / 'results')}\nThe table, plot and metrics are in {folder}"))
    return folder


def _launch(argv: list[str], gpus: list[str], index: int, count: int) -> None:
    """One worker for each GPU, as this command with a shard in place of `--gpus`."""
    visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",") if os.environ.get("CUDA_VISIBLE_DEVICES") else None
    if visible is not None and not all(gpu.isdecimal() and int(gpu) < len(visible) for gpu in gpus):
        raise ValueError(f"--gpus counts from 0 among the {len(visible)} that CUDA_VISIBLE_DEVICES names; got {gpus}.")
    start = next(position for position, word in enumerate(argv) if word.startswith("--gpus"))
    rest = argv[:start] + argv[start + 1 + (0 if "=" in argv[start] else len(gpus)) :]
    workers = [
        subprocess.Popen(
            [sys.executable, sys.argv[0], *rest, "--shard", str(index * len(gpus) + place), str(count * len(gpus))],
            env=os.environ | {"CUDA_VISIBLE_DEVICES": gpu if visible is None else visible[int(gpu)]},
        )
        for place, gpu in enumerate(gpus)
    ]
    try:
        failed = [gpu for gpu, worker in zip(gpus, workers, strict=True) if worker.wait()]
    finally:
        for worker in workers:
            worker.terminate()
    if failed:
        raise ValueError(f"The workers on GPUs {failed} failed; see above. The same command resumes them.")


def _record(
    section: Reproduce, name: str, arguments: argparse.Namespace, flags: dict[str, Any], found: dict[str, Any]
) -> dict[str, Any]:
    """All that the report needs. It is made to be published, so paths are cut to their last part."""

    def shown(key: str, value: Any) -> Any:
        if key not in keys_where(path=True) or not value:
            return value
        return "DATA" if key == "data_root" else data_name(value)

    words = ["python", "recipes/reproduce.py", name, "--scale", arguments.scale]
    for module in arguments.modules:
        words += ["--import", module]
    for key, value in flags.items():
        flag = key.replace("_", "-")
        values = value if isinstance(value, list) else [shown(key, value)]
        words += [f"--{'' if value else 'no-'}{flag}"] if isinstance(value, bool) else [f"--{flag}", *map(str, values)]
    return {
        "title": section.title,
        "scale": arguments.scale,
        "command": shlex.join(words),
        "published": section.published,
        "published_for": section.published_for,
        "versions": versions(),
        **found,
        "config": {key: shown(key, value) for key, value in found["config"].items()},
        "runs": _rounded(found["runs"]),
    }


def _rounded(content: Any) -> Any:
    if isinstance(content, dict):
        return {key: _rounded(value) for key, value in content.items()}
    if isinstance(content, list):
        return list(map(_rounded, content))
    return float(f"{content:.4g}") if isinstance(content, float) else content
