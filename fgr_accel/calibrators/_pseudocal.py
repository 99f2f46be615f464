"""PseudoCal: a temperature for a domain that has no labels."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fgr_accel._core.arrays import Scores
from fgr_accel._core.inference import split_batch, to_model
from fgr_accel._core.models import logits_of
from fgr_accel.calibrators._on_images import ImageCalibrator, NothingToFitError
from fgr_accel.calibrators._rows import extreme_rows
from fgr_accel.calibrators._temperature import Scaled
from fgr_accel.calibrators._temperature_solver import fit_inverse_temperature
from fgr_accel.calibrators._tensors import as_logits

_ADVICE = "Shuffle the loader, and use batches of 32 images or more."


class PseudoCal(Scaled, ImageCalibrator, kind="pseudocal"):
    """A temperature from the model and unlabelled images of the target domain (Hu et al., ICML 2024).

    Pairs of images with different predictions are blended, each blend is labelled with the prediction for its
    larger part, and T minimises the NLL on those. It never changes a prediction. It is a heuristic, and weakens
    where the model's accuracy on the target is low. Images are paired within a batch, so shuffle the loader.

    Args:
        mix: the share λ of the first image, above 0.5 and below 1. Higher values give a lower T.
        soft: label a blend with the top class of the blended probabilities.
        seed: seeds the pairing.
    """

    needs_labels = False

    def __init__(self, mix: float = 0.65, *, soft: bool = False, seed: int = 0) -> None:
        if not 0.5 < mix < 1:
            raise ValueError(f"mix must lie above 0.5 and below 1, got {mix!r}.")
        super().__init__(mix=float(mix), soft=bool(soft), seed=int(seed))

    def fit_images(self, model: nn.Module, loader: Iterable[Any], progress: bool) -> None:
        from tqdm.auto import tqdm

        generator = torch.Generator().manual_seed(self.settings["seed"])
        blends, seen = [], 0
        for batch in tqdm(loader, desc="Blending", disable=not progress, leave=False):
            images = to_model(split_batch(batch)[0], model)
            seen += len(images)
            blend = self._blend(model, images, torch.randperm(len(images), generator=generator))
            if blend is not None:
                blends.append(blend)
        if not blends:
            raise NothingToFitError(
                f"No two images of a batch have different predictions, so none can be blended. {_ADVICE}"
            )
        logits, labels = (torch.cat(parts) for parts in zip(*blends, strict=True))
        if len(labels) < seen / 5:
            warnings.warn(f"Only {len(labels)} of {seen} images could be blended. {_ADVICE}", stacklevel=3)
        ordinary = ~extreme_rows(logits, labels)
        inverse = fit_inverse_temperature(logits[ordinary], labels[ordinary])
        self.set_fitted({"inverse_temperature": inverse}, logits.shape[1])

    def _blend(self, model: nn.Module, images: Tensor, partners: Tensor) -> tuple[Tensor, Tensor] | None:
        """The logits and pseudo-labels of the blends of each image with its partner, where their predictions differ."""
        mix, probs = self.settings["mix"], _checked_logits(model, images).softmax(1)
        predictions = probs.argmax(1)
        first = (predictions != predictions[partners]).nonzero()[:, 0]
        if not len(first):
            return None
        second = partners[first]
        logits = _checked_logits(model, mix * images[first] + (1 - mix) * images[second])
        if self.settings["soft"]:
            return logits, probs[second].lerp(probs[first], mix).argmax(1)
        return logits, predictions[first]


def _checked_logits(model: nn.Module, images: Tensor) -> Tensor:
    return as_logits(Scores(logits_of(model(images)), None, True).check().matrix, True).cpu()
