"""Trains one method and seed, and chooses the dual focal loss's γ where the method has one."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from fgr_accel.experiments import _state
from fgr_accel.experiments._folder import RunFolder
from fgr_accel.experiments._loop import Training
from fgr_accel.experiments._method_info import Method


@dataclass
class TrainedModel:
    """What `Experiment.train` returns.

    Attributes:
        method: The name of the training method.
        seed: The seed.
        model: The trained module, on the device. With `cache_features` it is the head alone.
        record: What results.json says of the training: the chosen `gamma`, each candidate's `validation` metrics, and
            the seconds that it took.
    """

    method: str
    seed: int
    model: nn.Module
    record: dict[str, Any]


def train_best(folder: RunFolder, method: Method, seed: int) -> TrainedModel:
    """Train, or load what is trained. Of several γ, the one with the lowest validation ECE is kept."""
    config = folder.task.config
    candidates: list[Any] = sorted(set(config.gamma)) if method.searches_gamma else [None]
    tried: list[dict[str, Any]] = []
    epochs: _state.Log = []
    best: dict[str, Any] = {}
    for gamma in candidates:
        training = Training(folder, method, gamma, seed)
        training.run()
        epochs += training.log
        tried.append({"gamma": gamma, **_state.chosen(training.log, config.select)})
        if best and tried[-1]["ece"] >= best["ece"]:
            break
        best, weights = tried[-1], _state.copy_weights(training.model)
        # A larger γ only lowers the confidence, so the search ends once that is too low.
        if gamma is None or best["overconfidence"] <= 0:
            break
        if gamma != candidates[-1]:
            del training  # its memory is needed for the next one
    training.model.load_state_dict(weights)
    record = {
        "gamma": best["gamma"],
        "validation": tried,
        "training_seconds": sum(entry["seconds"] for entry in epochs),
        "shared_seconds": sum(entry["seconds"] for entry in epochs if entry.get("shared")),
    }
    return TrainedModel(method.name, seed, training.model, record)
