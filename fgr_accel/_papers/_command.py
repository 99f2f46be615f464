"""`recipes/reproduce.py`: runs an experiment's methods, seeds and domains, and writes its table and plot."""

import argparse
import functools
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
from fgr_accel._datasets import data_name, write_miniature
from fgr_accel._papers._plan import Plan, Reproduce, slurm_shard
from fgr_accel._papers._report import write_report
from fgr_accel._papers._studies import STUDIES
from fgr_accel._papers._study_jobs import Study
from fgr_accel.experiments import (
    Config,
    add_flags,
    begin,
    digest,
    explained,
    new_parser,
    parse,
    prepare,
    read_settings,
    run,
    versions,
)

_PATHS = ("data_root", "frost", "corrupted", "checkpoint", "data", "model")
_NOT_FLAGS = {"output", "push_to_hub", "public"}


def reproduce(configs: StrPath, argv: Sequence[str] | None = None, description: str | None = None) -> Path:
    """The command line of `recipes/reproduce.py`, for the experiments in the folder `configs`. Returns the report's."""
    argv = sys.argv[1:] if argv is None else list(argv)
    files = sorted(Path(configs).glob("*.yaml"))
    names = [file.stem for file in files if "reproduce" in read_settings(file)]
    parser = new_parser(description, "%(prog)s EXPERIMENT --scale paper|small|smoke [--KEY VALUE ...]")
    parser.add_argument("experiment", help=f"one of {', '.join(names)}; a config file; or a results.json to draw again")
    parser.add_argument("--scale", choices=["paper", "small", "smoke"], default=None, help="smoke makes its own data")
    parser.add_argument("--output", default="runs/reproduce", help="one folder can serve all experiments (%(default)s)")
    parser.add_argument("--gpus", nargs="+", default=[], metavar="ID", help="split the runs over these GPUs")
    parser.add_argument("--shard", nargs=2, type=int, default=None, metavar=("I", "N"), help="do part I (from 0) of N")
    parser.add_argument("--table", action="store_true", default=False, help="train nothing; report what is finished")
    add_flags(parser.add_argument_group("overrides"), set(Config.model_fields) - _NOT_FLAGS)
    own, flags = parse(parser, argv)

    source = Path(own.experiment)
    source = source / "results.json" if (source / "results.json").is_file() and own.experiment not in names else source
    if source.suffix == ".json":
        print(write_report(read_json(source, "sweep"), source.with_suffix("")))
        print(f"The table and the plot are beside {source}")
        return source.parent
    if own.experiment in names:
        source = Path(configs, f"{own.experiment}.yaml")
    elif not source.is_file():
        parser.error(f"there is no experiment {own.experiment!r}; choose one of {', '.join(names)}")
    if own.scale is None:
        parser.error("choose --scale: paper takes GPU days, small an hour or so on a CPU, and smoke seconds")
    with explained(parser):
        stored = read_settings(source)
        if "reproduce" not in stored:
            parser.error(f"{source} has no reproduce section; run it with train_fgr.py")
        output = Path(own.output).expanduser()
        study = STUDIES.get(stored["reproduce"].get("study", "")) if isinstance(stored["reproduce"], dict) else None
        if own.scale == "smoke" and not {"data", "data_root"} & set(flags):
            stored["data_root"] = str(output / "miniatures")
            write = (
                functools.partial(write_miniature, stored.get("data", "")) if study is None else study.write_miniature
            )
            write(output / "miniatures")
        plan = Plan.of(stored, own.scale, flags) if study is None else Study(stored, own.scale, flags)
    index, count = own.shard or slurm_shard()
    if not 0 <= index < count:
        parser.error("--shard I N needs 0 <= I < N")

    if own.gpus and not own.table:
        _launch(argv, own.gpus, index, count)
    with warnings.catch_warnings():
        if own.scale == "smoke":
            warnings.simplefilter("ignore", UserWarning)  # of course the models are poor
        shard = None if own.gpus or own.table else (index, count)
        found = plan.work(shard, output) if isinstance(plan, Study) else _work(plan, shard, output)
    changes = {key: value for key, value in flags.items() if key not in ("data_root", "frost", "workers", "trackers")}
    folder = output / (f"{source.stem}-{own.scale}" + f"-{digest(changes)[:6]}" * bool(changes))
    if own.table and not found["runs"]:
        raise ValueError(f"No run with these settings is finished in {output}. Leave out --table to train.")
    if PartialState().is_main_process:
        record = _record(plan.section, own.experiment if own.experiment in names else source.name, own, flags, found)
        write_json(folder / "results.json", "sweep", record, indent=None)
        print(f"\n{write_report(record, folder / 'results')}\nThe table, plot and figures are in {folder}")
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


def _work(plan: Plan, shard: tuple[int, int] | None, output: Path) -> dict[str, Any]:
    """Do the unfinished jobs of `shard`. Returns what is particular to the record of a grid."""
    mine = [] if shard is None else plan.share(*shard)
    prepared = [prepare(config, output) for config in plan.variants]  # every variant is checked before any trains
    if any(folder.setup.unseen and folder.setup.config.shifts for _, folder in prepared):
        raise ValueError("A table is of an unseen domain or of corruptions. Leave out --shifts, or use eval_shift.py.")
    for variant, (accelerator, folder) in enumerate(prepared):
        jobs = [(method, seed) for index, method, seed in mine if index == variant]
        if any(folder.results(*job) is None for job in jobs):
            begin(accelerator, folder)
            for job in jobs:
                if folder.results(*job) is None:
                    run(accelerator, folder, *job)
            for tracker in accelerator.trackers:
                tracker.finish()
            folder.setup.release()
    runs = []
    for index, method, seed in plan.jobs():
        if (results := prepared[index][1].results(method, seed)) is not None:
            value = getattr(plan.variants[index], plan.key or "") if plan.depends(method) else None
            runs.append({"variant": value, **results})
    return {
        "config": prepared[0][1].setup.config.model_dump(exclude=_NOT_FLAGS),
        "varies": plan.key,
        "variants": [getattr(config, plan.key) for config in plan.variants] if plan.key else [],
        "planned": len(plan.jobs()),
        "runs": runs,
    }


def _record(
    section: Reproduce, name: str, own: argparse.Namespace, flags: dict[str, Any], found: dict[str, Any]
) -> dict[str, Any]:
    """All that the report needs. It is made to be published, so paths are cut to their last part."""

    def shown(key: str, value: Any) -> Any:
        return ("DATA" if key == "data_root" else data_name(value)) if key in _PATHS and value else value

    words = ["python", "recipes/reproduce.py", name, "--scale", own.scale]
    for key, value in flags.items():
        flag = key.replace("_", "-")
        values = value if isinstance(value, list) else [shown(key, value)]
        words += [f"--{'' if value else 'no-'}{flag}"] if isinstance(value, bool) else [f"--{flag}", *map(str, values)]
    return {
        "title": section.title,
        "scale": own.scale,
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
