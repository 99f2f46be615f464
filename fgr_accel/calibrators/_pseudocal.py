"""PseudoCal: a temperature for a domain that has no labels."""

import warnings
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from fgr_accel._core.arrays import Scores
from fgr_accel._core.models import evaluating, logits_of
from fgr_accel.calibrators._base import Rows
from fgr_accel.calibrators._temperature import Scaled, fit_inverse_temperature
from fgr_accel.calibrators._tensors import as_logits
from fgr_accel.predictions import split_batch, to_model


class PseudoCal(Scaled, kind="pseudocal"):
    """A temperature from the model and unlabelled images of the target domain (Hu et al., ICML 2024).

    Pairs of images with different predictions are blended, each blend is labelled with the prediction for its
    larger part, and T minimises the NLL on those. It never changes a prediction. It is a heuristic, and weakens
    where the model's accuracy on the target is low.

    Args:
        mix: the share λ of the first image, above 0.5 and below 1. Higher values give a lower T.
        soft: label a blend with the top class of the blended probabilities.
        seed: seeds the pairing.
    """

    def __init__(self, mix: float = 0.65, *, soft: bool = False, seed: int = 0) -> None:
        if not 0.5 < mix < 1:
            raise ValueError(f"mix must lie above 0.5 and below 1, got {mix!r}.")
        super().__init__(mix=float(mix), soft=bool(soft), seed=int(seed))

    def fit(self, model: nn.Module, loader: Iterable[Any], *, progress: bool = False) -> Self:  # type: ignore[override]
        """One pass over `loader`, which must be shuffled: images are paired within a batch. Labels are not read."""
        from tqdm.auto import tqdm

        if not isinstance(model, nn.Module) or isinstance(loader, Tensor):
            raise TypeError("PseudoCal is fitted on a model and batches of images: fit(model, images.split(64)).")
        mix, generator = self.settings["mix"], torch.Generator().manual_seed(self.settings["seed"])

        def logits_for(images: Tensor) -> Tensor:
            return as_logits(Scores(logits_of(model(images)), None, True).check().matrix, True).cpu()

        logits, labels, seen = [], [], 0
        with evaluating(model), torch.no_grad():
            for batch in tqdm(loader, desc="Blending", disable=not progress, leave=False):
                images = to_model(split_batch(batch)[0], model)
                probs, partner = logits_for(images).softmax(1), torch.randperm(len(images), generator=generator)
                first = (probs.argmax(1) != probs.argmax(1)[partner]).nonzero()[:, 0]
                seen += len(images)
                if len(first):
                    logits.append(logits_for(mix * images[first] + (1 - mix) * images[partner[first]]))
                    votes = probs[partner[first]].lerp(probs[first], mix if self.settings["soft"] else 1.0)
                    labels.append(votes.argmax(1))
        advice = "Shuffle the loader, and use batches of 32 images or more."
        if not logits:
            raise ValueError(f"No two images of a batch have different predictions, so none can be blended. {advice}")
        rows = Rows(torch.cat(logits), torch.cat(labels))
        if len(rows.labels) < seen / 5:
            warnings.warn(f"Only {len(rows.labels)} of {seen} images could be blended. {advice}", stacklevel=2)
        return self._fit_rows(rows, model)

    def _fit(self, rows: Rows) -> dict[str, Tensor | float]:
        return {"inverse_temperature": fit_inverse_temperature(rows.logits, rows.labels)}
