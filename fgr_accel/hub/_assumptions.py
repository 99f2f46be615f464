"""Tests the preprocessing that was assumed for bare weights, which do not say how they were trained."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn

from fgr_accel._core.arrays import Array
from fgr_accel._core.inference import Outputs, run_model
from fgr_accel.data._images import Images
from fgr_accel.data._preprocessing import Preprocessing

_MOST_IMAGES, _BATCH = 128, 16
_SIZES = (32, 64, 128, 224, 320)
_NORMALISATIONS = ((IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD), ((0.5,), (0.5,)), ((0.0,), (1.0,)))
_STANDARD_ERRORS = 3
_MOST_REPAIRED_BY_CHANCE = 0.3  # any change of the input turns some errors right, and as many right answers wrong


def check_assumptions(model: nn.Module, preprocessing: Preprocessing, images: Images | None) -> list[str]:
    """Refuse assumed settings if other usual ones are significantly more accurate on a sample of labelled `images`.

    Nothing is adopted, since the best of a few settings need not be the one used in training.

    Returns:
        A note for the user on what was assumed and how it was tested, or none if nothing was assumed.
    """
    if not (assumed := preprocessing.assumed):
        return []
    config = preprocessing.data_config | {"image_size": preprocessing.input_size[-1]}
    note = (
        f"The weights do not state their preprocessing, so it is taken to be {_flags({k: config[k] for k in assumed})}."
    )
    if images is None:
        return [f"{note} Without labels this cannot be tested."]
    images = images.subset(images.labels.reshape(len(images), -1).max(1) >= 0).sample(_MOST_IMAGES)
    right = _is_right(model, preprocessing, images)
    own_side = statistics.median_low(min(images.open(index).size) for index in range(min(len(images), 15)))
    choices: list[Sequence[dict[str, Any]]] = [
        [{"image_size": side} for side in sorted({*_SIZES, min(own_side, 384)})],
        [{"mean": mean, "std": std} for mean, std in _NORMALISATIONS if len(mean) in (1, preprocessing.channels)],
        [{"crop_pct": 1.0}],
    ]
    best: dict[str, Any] = {}
    best_right = right
    for group in choices:  # one kind of setting at a time, each beside the best of those before it
        for settings in [best | choice for choice in group if choice.keys() <= set(assumed)]:
            other = _if_better(model, preprocessing, settings, images, best_right)
            best, best_right = (best, best_right) if other is None else (settings, other)
    gained, lost = (best_right & ~right).sum(), (right & ~best_right).sum()
    if gained - lost > _STANDARD_ERRORS * math.sqrt(gained + lost):
        raise ValueError(
            f"{note} That gives an accuracy of {right.mean():.0%} on {len(images)} images, but {_flags(best)} gives "
            f"{best_right.mean():.0%}. Give the --image-size, --mean, --std and --crop-pct of its training."
        )
    return [f"{note} No other usual setting was significantly more accurate on {len(images)} images."]


def _if_better(
    model: nn.Module, preprocessing: Preprocessing, settings: dict[str, Any], images: Images, right: Array
) -> Array | None:
    """Which images are right under `settings`, if more are than in `right`. Errors are tried first, to save time."""
    changed, result = preprocessing.changed(**settings), right.copy()
    if changed is preprocessing or (~right).sum() <= _STANDARD_ERRORS**2:
        return None
    try:
        result[~right] = _is_right(model, changed, images.subset(~right))
        if result[~right].mean() < _MOST_REPAIRED_BY_CHANCE:
            return None
        result[right] = _is_right(model, changed, images.subset(right))
    except (AssertionError, RuntimeError):  # the model cannot take that size
        return None
    return result if result.sum() > right.sum() else None


def _is_right(model: nn.Module, preprocessing: Preprocessing, images: Images) -> Array:
    if not len(images):
        return np.zeros(0, bool)
    chunks = np.array_split(np.arange(len(images)), math.ceil(len(images) / _BATCH))
    batches = (
        torch.stack([preprocessing(images.open(at, preprocessing.channels)) for at in chunk]) for chunk in chunks
    )
    logits = Outputs.joined(run_model(model, batches)).logits.numpy()
    if images.labels.ndim == 1 and logits.shape[1] > 1:
        return logits.argmax(1) == images.labels
    labels = images.labels.reshape(logits.shape)
    return (((logits > 0) == labels) | (labels < 0)).all(1)


def _flags(settings: dict[str, Any]) -> str:
    values = {key: " ".join(f"{number:g}" for number in np.ravel(value)) for key, value in settings.items()}
    return " ".join(f"--{key.replace('_', '-')} {value}" for key, value in values.items())
