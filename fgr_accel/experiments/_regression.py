"""Scoring and calibrating a regression, for PovertyMap."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import prepare_data_loader
from scipy.optimize import isotonic_regression
from torch import nn

from fgr_accel._core.arrays import Array
from fgr_accel._core.models import evaluating
from fgr_accel.calibrators import hardest_mixture
from fgr_accel.experiments._setup import Setup


def predict(accelerator: Any, model: nn.Module, setup: Setup, images: Any) -> Array:
    loader = torch.utils.data.DataLoader(images, setup.config.batch_size, num_workers=setup.config.workers)
    with evaluating(model), torch.no_grad():
        batches = prepare_data_loader(loader, accelerator.device, put_on_device=True)
        return (
            torch.cat([accelerator.gather_for_metrics(model(bands)[:, 0]).cpu() for bands, _ in batches])
            .double()
            .numpy()
        )


def summarise(output: Array, images: Any) -> dict[str, float]:
    """Pearson's r, its lower value among the groups, and the mean squared error. A constant output has r = 0."""

    def pearson(rows: Any) -> float:
        return float(np.corrcoef(output[rows], images.labels[rows])[0, 1]) if np.ptp(output[rows]) else 0.0

    worst = min(pearson(group) for group in images.groups.T if group.sum() > 1)
    return {"pearson": pearson(slice(None)), "worst_group": worst, "mse": float(np.mean((output - images.labels) ** 2))}


def fit_isotonic(output: Array, target: Array, domains: Array | None) -> Callable[[Array], Array]:
    """The non-decreasing map with the least squared error: of the pool, or with `domains` of the worst of them."""
    knots, place = np.unique(output, return_inverse=True)
    _, domain, counts = np.unique(np.zeros(len(output)) if domains is None else domains, False, True, True)

    def fit(weights: Array) -> Array:
        each = (np.maximum(weights, 1e-12) / counts)[domain]
        mass = np.bincount(place, each)
        return isotonic_regression(np.bincount(place, each * target) / mass, weights=mass).x

    def errors(weights: Array) -> Array:
        return np.bincount(domain, (fit(weights)[place] - target) ** 2) / counts

    values = fit(np.ones(1) if len(counts) == 1 else hardest_mixture(errors, len(counts)))
    return lambda new: np.interp(new, knots, values)


def score(accelerator: Any, model: nn.Module, setup: Setup) -> dict[str, Any]:
    held = setup.validation.images
    seen = predict(accelerator, model, setup, setup.validation)
    maps = {
        name: fit_isotonic(seen, held.labels, held.domains if "robust" in name else None)
        for name in setup.config.compare
    }
    outputs = {name: (predict(accelerator, model, setup, part), part.images) for name, part, _ in setup.cells()}
    return {
        "corruptions": None,
        "test": {name: summarise(*pair) for name, pair in outputs.items()},
        "post_hoc": {
            key: {name: summarise(f(output), images) for name, (output, images) in outputs.items()}
            for key, f in maps.items()
        },
    }
