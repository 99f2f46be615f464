"""Runs every method and seed of a config into one run folder."""

import hashlib
import importlib.metadata
import json
import platform
import re
import warnings
from pathlib import Path
from typing import Any

import torch
import yaml
from accelerate import Accelerator
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, filter_trackers, get_available_trackers

from fgr_accel._files import atomic, read_json, stamp, write_json, write_text
from fgr_accel.calibrators import TemperatureScaling
from fgr_accel.data._splits import data_name
from fgr_accel.experiments._config import METHODS, Config
from fgr_accel.experiments._loop import train
from fgr_accel.experiments._results import reliability_figure, results_table
from fgr_accel.experiments._scoring import predict, predict_test, summarise_domains
from fgr_accel.experiments._setup import Setup, build_model, set_up
from fgr_accel.hub import push_to_hub, save_calibrated
from fgr_accel.hub._remote import check_push
from fgr_accel.predictions import Predictions

# These may change between two launches into one folder: they add runs, or do not bear on the results.
_FREE_KEYS = {"method", "seed", "output", "trackers", "push_to_hub", "public"}


def run_experiment(config: Config) -> Path:
    """Train, score and print the table. Finished work in the run folder, which is returned, is not done again."""
    missing = set(config.trackers) - {str(tracker) for tracker in get_available_trackers()}
    if missing:
        name = min(missing)
        cure = (
            f"Run: pip install {name}" if name in LOGGER_TYPE_TO_CLASS else f"Choose from {list(LOGGER_TYPE_TO_CLASS)}"
        )
        raise ValueError(f"The tracker {name!r} is not available. {cure}")
    if config.push_to_hub is not None:
        check_push(config.push_to_hub, None)
    accelerator = Accelerator(
        mixed_precision=config.mixed_precision,
        gradient_accumulation_steps=config.accumulation,
    )
    with accelerator.local_main_process_first():
        setup = set_up(config.model_copy(update={"mixed_precision": accelerator.mixed_precision}))
    folder = _claim(accelerator, setup)
    accelerator.print(
        f"{config.data}: {len(setup.train)} training, {len(setup.validation)} validation and {len(setup.test)} test "
        f"images at {setup.config.image_size} px; {len(setup.classes)} classes: {', '.join(setup.classes[:10])}"
        f"{', ...' * (len(setup.classes) > 10)}\nRun folder: {folder}"
    )
    if min(len(setup.validation), len(setup.test)) < 200 and accelerator.is_main_process:
        warnings.warn("With under 200 held-out images, ECE and the fitted temperature are mostly noise.", stacklevel=2)
    accelerator.project_configuration.set_directories(str(folder))
    accelerator.log_with = filter_trackers(config.trackers, str(folder))
    accelerator.init_trackers("fgr-accel", {key: str(value) for key, value in setup.config})

    names = {f"{method}-seed{seed}": (method, seed) for seed in config.seed for method in config.method}
    for name, (method, seed) in names.items():
        if (folder / name / "results.json").exists():
            accelerator.print(f"{name} is finished already; its stored results are shown")
        else:
            _run(accelerator, setup, method, seed, folder / name)
        accelerator.wait_for_everyone()

    if accelerator.is_main_process:
        runs = [read_json(folder / name / "results.json", "results") for name in names]
        write_json(folder / "results.json", "results", {"config": setup.config.model_dump(), "runs": runs})
        with atomic(folder / "reliability.png") as scratch:
            first: dict[str, Path] = {method: folder / f"{method}-seed{config.seed[0]}" for method in config.method}
            reliability_figure(first).savefig(scratch, dpi=130)
        print(f"\n{results_table(runs)}\n\nResults, diagram, predictions and checkpoints are in {folder}")
        if config.push_to_hub is not None:
            print(push_to_hub(folder / next(iter(names)) / "checkpoint", config.push_to_hub, private=not config.public))
    accelerator.end_training()
    return folder


def _claim(accelerator: Any, setup: Setup) -> Path:
    """Choose the run folder and record the settings in it. One whose runs were made with others is refused."""
    config = setup.config
    settings = config.model_dump(exclude=_FREE_KEYS) | {"processes": accelerator.num_processes}
    identity = hashlib.sha256(json.dumps([settings, setup.digests], sort_keys=True).encode()).hexdigest()
    name = re.sub(r"\W+", "_", data_name(config.data))
    folder = Path(config.output or f"runs/{name}-{identity[:8]}").expanduser()
    if folder.is_file():
        raise ValueError(f"{folder} is a file. Give a folder as --output.")
    if (folder / "run.json").exists():
        stored = read_json(folder / "run.json", "run")
        changed = [f"{key} was {old!r}" for key, old in stored["settings"].items() if settings.get(key) != old]
        changed += [f"the {key} changed" for key, old in stored["digests"].items() if setup.digests.get(key) != old]
        if changed and any(folder.glob("*/*/log.json")):
            raise ValueError(f"{folder} holds another run ({'; '.join(changed)}). Give another --output.")
    elif any((folder / name).exists() for name in ("config.yaml", "results.json")):
        raise ValueError(f"{folder} holds files that are not from a run and would be replaced. Give another --output.")
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        versions = {name: importlib.metadata.version(name) for name in ("fgr-accel", "torch", "timm", "accelerate")}
        versions["python"] = platform.python_version()
        write_json(folder / "run.json", "run", {"settings": settings, "digests": setup.digests, "versions": versions})
        write_text(folder / "config.yaml", yaml.safe_dump(stamp("run") | config.model_dump(), sort_keys=False))
    return folder


def _run(accelerator: Any, setup: Setup, method: str, seed: int, folder: Path) -> None:
    """Train, choosing γ by validation ECE, then score the chosen model alone on the test split."""
    candidates: list[Any] = sorted(set(setup.config.gamma)) if METHODS[method].focal else [None]
    tried, seconds, weights = [], 0.0, {}
    for gamma in candidates:
        name = f"{method}-seed{seed}" + ("" if gamma is None else f"-gamma{gamma:g}")
        model, log = train(accelerator, setup, method, gamma, seed, folder / name)
        seconds += sum(entry["seconds"] for entry in log)
        tried.append({"gamma": gamma, **log[-1]})
        best = min(tried, key=lambda entry: entry["ece"])
        if best is tried[-1]:
            state = accelerator.unwrap_model(model).state_dict()
            weights = {key: value.to("cpu", copy=True) for key, value in state.items()}
        # A larger γ only lowers the confidence, so the search ends once that is too low or the error has risen.
        if best is not tried[-1] or best["overconfidence"] <= 0:
            break

    accelerator.unwrap_model(model).load_state_dict(weights)
    validation: Any = predict(accelerator, model, setup, setup.validation)
    test = predict_test(accelerator, model, setup)
    if not accelerator.is_main_process:
        return
    calibrator = TemperatureScaling().fit(validation.logits, validation.labels)
    validation.save(folder / "validation.safetensors")
    test.save(folder / "test.safetensors")
    _save_checkpoint(setup, weights, calibrator, test, folder / "checkpoint")
    device = accelerator.device
    results = {
        "method": method,
        "seed": seed,
        "gamma": best["gamma"],
        "validation": tried,
        "temperature": calibrator.temperature,
        "test": summarise_domains(test),
        "test_after_temperature": summarise_domains(test, calibrator),
        "training_seconds": seconds,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
    }
    write_json(folder / "results.json", "results", results)


def _save_checkpoint(
    setup: Setup, weights: dict[str, Any], calibrator: TemperatureScaling, test: Predictions, folder: Path
) -> None:
    model = build_model(setup.config, len(setup.classes))
    model.load_state_dict(weights)
    name = data_name(setup.config.data)
    save_calibrated(
        model,
        calibrator,
        folder,
        labels=setup.classes,
        preprocessing=setup.data_config,
        fitted_on=f"{len(setup.validation):,} validation images of {name}",
        evaluation=test,
        evaluated_on=f"{name} (test split; generated shifts: {', '.join(setup.config.shifts)})",
    )
