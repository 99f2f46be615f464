"""One method and seed: choose γ, score the model, and store it."""

import platform
import re
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fgr_accel._core.files import write_json
from fgr_accel._core.models import find_head
from fgr_accel._datasets import data_name
from fgr_accel.calibrators import Calibrator
from fgr_accel.experiments import _regression, _state
from fgr_accel.experiments._folder import RunFolder
from fgr_accel.experiments._loop import train
from fgr_accel.experiments._methods import root
from fgr_accel.experiments._model import build_model, stored_preprocessing
from fgr_accel.experiments._post_hoc import PostHoc
from fgr_accel.experiments._scoring import score
from fgr_accel.experiments._setup import Setup
from fgr_accel.hub import save_calibrated
from fgr_accel.predictions import Predictions


def best_model(accelerator: Any, folder: RunFolder, method: str, seed: int) -> tuple[nn.Module, dict[str, Any]]:
    """Train, or load what is trained, choosing γ by validation ECE. Also returns the record of that."""
    config = folder.setup.config
    candidates: list[Any] = sorted(set(config.gamma)) if root(method) == "dual_focal" else [None]
    tried, epochs, weights = [], [], {}
    for gamma in candidates:
        model, log = train(accelerator, folder, method, gamma, seed)
        epochs += log
        tried.append({"gamma": gamma, **_state.chosen(log, config.select)})
        best = min(tried, key=lambda entry: entry.get("ece", 0))
        if best is tried[-1]:
            weights = _state.weights(accelerator, model)
        # A larger γ only lowers the confidence, so the search ends once that is too low or the error has risen.
        if best is not tried[-1] or best.get("overconfidence", 0) <= 0:
            break
    accelerator.unwrap_model(model).load_state_dict(weights)
    return model, {
        "method": method,
        "seed": seed,
        "gamma": best["gamma"],
        "validation": tried,
        "training_seconds": sum(entry["seconds"] for entry in epochs),
        "shared_seconds": sum(entry["seconds"] for entry in epochs if entry.get("shared")),
    }


def run(accelerator: Any, folder: RunFolder, method: str, seed: int) -> None:
    """Only the chosen model meets the test images. `results.json` comes last, and marks the run as finished."""
    setup, path = folder.setup, folder.run(method, seed)
    model, results = best_model(accelerator, folder, method, seed)
    began = time.perf_counter()
    results |= (
        _regression.score(accelerator, model, setup)
        if setup.regression
        else _score(accelerator, model, setup, seed, path)
    )
    results["scoring_seconds"] = time.perf_counter() - began
    if accelerator.is_main_process:
        device = accelerator.device
        results["device"] = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        write_json(path / "results.json", "results", results | {"hardware": hardware(accelerator)})
    accelerator.wait_for_everyone()


def _score(accelerator: Any, model: nn.Module, setup: Setup, seed: int, path: Path) -> dict[str, Any]:
    post_hoc, config = PostHoc(accelerator, model, setup, seed), setup.config
    maps = {
        name: post_hoc.map(name) for name in dict.fromkeys(["none", "temperature", config.calibrator, *config.compare])
    }
    figures, (test, calibrated) = score(accelerator, post_hoc.reader or model, setup, maps, ["none", config.calibrator])
    results = {
        "temperature": post_hoc.temperature.temperature,
        "corruptions": setup.corruptions,
        "test": figures.pop("none"),
        "test_after_temperature": figures.pop("temperature"),
        "unfamiliarity": figures.pop("unfamiliarity", None),
        "post_hoc": figures,
    }
    if accelerator.is_main_process:
        post_hoc.validation.save(path / "validation.safetensors")
        test.save(path / "test.safetensors")
        if config.save_checkpoint:
            calibrator = post_hoc.fitted(config.calibrator)
            _save_checkpoint(
                setup, _state.weights(accelerator, model), calibrator, (test, calibrated), path / "checkpoint"
            )
    return results


def hardware(accelerator: Any) -> str:
    if accelerator.device.type == "cuda":
        return f"{accelerator.num_processes} × {torch.cuda.get_device_name(accelerator.device)}"
    if accelerator.device.type != "cpu":
        return accelerator.device.type
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    threads = torch.get_num_threads() * accelerator.num_processes
    return f"{threads} thread{'s' * (threads > 1)} of {name[1] if name else platform.machine()}"


def whole_model(setup: Setup, weights: dict[str, Tensor]) -> nn.Module:
    """The model on the CPU, with trained `weights` of what `Setup.new_model` makes."""
    model = build_model(setup.config, len(setup.classes))
    if setup.features is None:
        model.load_state_dict(weights)
    else:
        find_head(model)[0].load_state_dict({key.removeprefix("head."): value for key, value in weights.items()})
    return model


def _save_checkpoint(
    setup: Setup,
    weights: dict[str, Tensor],
    calibrator: Calibrator,
    test: tuple[Predictions, Predictions],
    folder: Path,
) -> None:
    model, name = whole_model(setup, weights), data_name(setup.config.data)
    shifted = setup.config.shifts and setup.config.save_shifted
    shifts = f"; {setup.corruptions} shifts: {', '.join(setup.config.shifts)}" if shifted else ""
    save_calibrated(
        model,
        calibrator,
        folder,
        labels=setup.classes,
        preprocessing=stored_preprocessing(model, setup.data_config),
        fitted_on=f"{len(setup.validation):,} validation images of {name}",
        evaluation=test,
        evaluated_on=f"{name} (test split{shifts})",
    )
