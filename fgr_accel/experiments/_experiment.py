"""Runs every method and seed of a config into one run folder."""

import warnings
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, filter_trackers, get_available_trackers

from fgr_accel._core.files import atomic, write_json
from fgr_accel.experiments._checks import check_domains
from fgr_accel.experiments._config import Config
from fgr_accel.experiments._features import Features
from fgr_accel.experiments._folder import RunFolder
from fgr_accel.experiments._model import build_model
from fgr_accel.experiments._results import reliability_figure, results_table
from fgr_accel.experiments._run import run
from fgr_accel.experiments._setup import set_up
from fgr_accel.experiments._setup_text_regression import OtherSetup, set_up_other
from fgr_accel.hub import check_push, push_to_hub


def run_experiment(config: Config) -> Path:
    """Train, score and print the table. Finished work in the run folder, which is returned, is not done again."""
    if config.push_to_hub is not None:
        check_push(config.push_to_hub, None)
    accelerator, folder = prepare(config)
    if isinstance(folder.setup, OtherSetup):
        raise ValueError(f"{config.data} is not image classification. Run it with recipes/reproduce.py.")
    begin(accelerator, folder)
    names = [(method, seed) for seed in config.seed for method in config.method]
    for method, seed in dict.fromkeys(names):
        if folder.results(method, seed) is None:
            run(accelerator, folder, method, seed)
        else:
            accelerator.print(f"{method}-seed{seed} is finished already; its stored results are shown")

    if accelerator.is_main_process:
        runs: list[Any] = [folder.results(*name) for name in dict.fromkeys(names)]
        write_json(folder.path / "results.json", "results", {"config": folder.setup.config.model_dump(), "runs": runs})
        with atomic(folder.path / "reliability.png") as scratch:
            first = {method: folder.run(method, config.seed[0]) for method in config.method}
            reliability_figure(first, folder.setup.corruptions).savefig(scratch, dpi=130)
        print(f"\n{results_table(runs)}\n\nResults, diagram, predictions and checkpoints are in {folder.path}")
        if config.push_to_hub is not None:
            print(push_to_hub(folder.run(*names[0]) / "checkpoint", config.push_to_hub, private=not config.public))
    accelerator.end_training()
    return folder.path


def prepare(config: Config, sweep: Path | None = None, **options: Any) -> tuple[Any, RunFolder]:
    """Check the config against the data and find its run folder. Nothing is written. `options` are for `set_up`."""
    missing = set(config.trackers) - {str(tracker) for tracker in get_available_trackers()}
    if missing:
        name = min(missing)
        cure = (
            f"Run: pip install {name}" if name in LOGGER_TYPE_TO_CLASS else f"Choose from {list(LOGGER_TYPE_TO_CLASS)}"
        )
        raise ValueError(f"The tracker {name!r} is not available. {cure}")
    accelerator = Accelerator(mixed_precision=config.mixed_precision, gradient_accumulation_steps=config.accumulation)
    if accelerator.distributed_type.value in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
        raise ValueError(
            f"The recipes do not support {accelerator.distributed_type.value}. Use recipes/launch/ddp.yaml."
        )
    with accelerator.local_main_process_first():
        config = config.model_copy(update={"mixed_precision": accelerator.mixed_precision})
        setup = set_up_other(config) or set_up(config, **options)
    check_domains(setup.config, setup.train.images, setup.validation.images)
    return accelerator, RunFolder.of(setup, accelerator.num_processes, sweep)


def begin(accelerator: Any, folder: RunFolder) -> None:
    """Claim the folder, say what is in the data, and start the trackers."""
    setup, config = folder.setup, folder.setup.config
    if config.cache_features:
        model = build_model(config, len(setup.classes))
        setup.features = Features(model, setup.data_config, accelerator, folder.shared)
    folder.claim(accelerator)
    others = "".join(f"; {len(images)} of the unseen {name!r}" for name, images in setup.unseen.items())
    others += f"; {setup.corruptions} corruptions" if setup.corruptions else ""
    kind = f"images at {config.image_size} px" if setup.data_config else "rows"
    accelerator.print(
        f"{config.data}: {len(setup.train)} training, {len(setup.validation)} validation and {len(setup.test)} test "
        f"{kind}{others}; {len(setup.classes)} classes: {', '.join(setup.classes[:10])}"
        f"{', ...' * (len(setup.classes) > 10)}\nRun folder: {folder.path}"
    )
    if min(len(setup.validation), len(setup.test)) < 200 and accelerator.is_main_process:
        warnings.warn("With under 200 held-out images, ECE and the fitted temperature are mostly noise.", stacklevel=2)
    accelerator.project_configuration.set_directories(str(folder.path))
    accelerator.log_with = filter_trackers(config.trackers, str(folder.path))
    accelerator.init_trackers("fgr-accel", {key: str(value) for key, value in config})
