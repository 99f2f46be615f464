"""One temperature, fitted on clean and perturbed images together."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from fgr_accel._core.inference import to_model
from fgr_accel._core.models import logits_of
from fgr_accel.calibrators._on_images import ImageCalibrator
from fgr_accel.calibrators._shift._batches import MIN_IMAGES, Channels, image_settings, perturbed_batches
from fgr_accel.calibrators._temperature import Scaled, TemperatureScaling


class PerturbedTemperature(Scaled, ImageCalibrator, kind="perturbed_temperature"):
    """Temperature scaling on a perturbed validation set (Tomani et al., arXiv 2012.10988).

    It is the baseline for `ShiftAwareTemperature`, and sees the same eleven views of each image. It gives up
    calibration on clean images for calibration on shifted ones.

    Args:
        mean: the mean of each channel that the loader subtracts. Without it, images are taken to lie in [0, 1].
        std: the standard deviation of each channel that the loader divides by.
        max_images: fitting reads this many images at most.
        seed: seeds the perturbations.
    """

    min_rows = MIN_IMAGES

    def __init__(self, mean: Channels = None, std: Channels = None, *, max_images: int = 5000, seed: int = 0) -> None:
        super().__init__(**image_settings(mean, std, max_images, seed))

    def fit_images(self, model: nn.Module, loader: Iterable[Any], progress: bool) -> None:
        logits, labels = [], []
        for batch in perturbed_batches(loader, model, self.settings, progress):
            for images in batch.inputs():
                logits.append(logits_of(model(to_model(images, model))).float().cpu())
                labels.append(batch.labels)
        fitted = TemperatureScaling().fit(torch.cat(logits), torch.cat(labels))
        self.set_fitted({"inverse_temperature": fitted.inverse_temperature}, fitted.num_classes or 0)
