"""Calibrators that are fitted on a model and images: their base class, and PseudoCal."""

import itertools
import warnings
from collections.abc import Iterable
from typing import Any, NoReturn, Self, cast

import torch
from torch import Tensor, nn

from fgr_accel._core.arrays import Scores
from fgr_accel._core.inference import Outputs, run_model, split_batch, split_calibrated
from fgr_accel._core.models import evaluating, weights_digest
from fgr_accel.calibrators._base import Calibrator, Rows
from fgr_accel.calibrators._rows import extreme_rows
from fgr_accel.calibrators._solvers import fit_inverse_temperature
from fgr_accel.calibrators._temperature import Scaled

_ADVICE = "Shuffle the loader, and use batches of 32 images or more."


class NothingToFitError(ValueError):
    """The images are valid, but the model's answers to them give the calibrator nothing to fit."""


class ImageCalibrator(Calibrator):
    """The base class for a calibrator that is fitted on a model and images, and not on stored logits.

    A subclass implements `fit_images`. If logits are enough to apply it, it implements `log_proba`. If it must see
    the images or the activations then too, it sets `reads_model = True` and overrides `run`. With
    `needs_labels = False` it is given unlabelled images of the domain where it will be used. If its constructor has
    the arguments `mean`, `std` or `seed`, the commands fill them in.

    Args:
        **settings: values to keep in `settings`, which is printed and saved.
    """

    needs_images = True

    def fit(self, model: nn.Module, loader: Iterable[Any], *, progress: bool = False) -> Self:  # type: ignore[override]
        """Fit on images that the model was not trained on. The model is not changed.

        Args:
            model: the trained classifier.
            loader: shuffled batches of images [N, C, H, W], with labels [N] if `needs_labels`. It is read once.
            progress: whether to show a progress bar.

        Returns:
            The calibrator itself.
        """
        if not isinstance(model, nn.Module) or isinstance(loader, Tensor):
            raise TypeError(
                f"{type(self).__name__} is fitted on a model and batches of images, not on logits: fit(model, loader)."
            )
        if split_calibrated(model)[1] is not None:
            raise TypeError("This model has a calibrator already. Fit on the classifier inside it: its .model.")
        self.check_model(model)
        with evaluating(model), torch.no_grad():
            self.fit_images(model, loader, progress)
        self.weights_digest = weights_digest(model)
        return self

    def fit_images(self, model: nn.Module, loader: Iterable[Any], progress: bool) -> None:
        """Compute the fitted values and store them with `set_fitted`. It runs without gradients.

        Args:
            model: the classifier, in eval mode.
            loader: the batches, which may be on another device than the model.
            progress: whether to show a progress bar.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement fit_images(model, loader, progress).")

    def fit_values(self, rows: Rows) -> NoReturn:
        """Refuse `rows` of logits, which are not enough for this kind of calibrator."""
        raise logits_are_not_enough(self)


def logits_are_not_enough(calibrator: Calibrator) -> ValueError:
    return ValueError(
        f"{type(calibrator).__name__} needs the model and images, so logits alone are not enough. Fit it with "
        "fit(model, loader), and run it with Calibrated(model, calibrator)."
    )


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
        generator = torch.Generator().manual_seed(self.settings["seed"])
        batches, copies = itertools.tee(split_batch(batch)[0] for batch in loader)
        blends, seen = list[Outputs](), 0
        for outputs, images in zip(run_model(model, batches, progress=progress), copies, strict=True):
            seen += len(images)
            mixed, labels = self._blend(images, outputs, torch.randperm(len(images), generator=generator))
            if len(labels):
                blends += run_model(model, [(mixed, labels)])
        if not blends:
            raise NothingToFitError(
                f"No two images of a batch have different predictions, so none can be blended. {_ADVICE}"
            )
        joined = Outputs.joined(blends)
        logits, labels = Scores(joined.logits, None, True).check().matrix, cast(Tensor, joined.labels)
        if len(labels) < seen / 5:
            warnings.warn(f"Only {len(labels)} of {seen} images could be blended. {_ADVICE}", stacklevel=3)
        ordinary = ~extreme_rows(logits, labels)
        inverse = fit_inverse_temperature(logits[ordinary], labels[ordinary])
        self.set_fitted({"inverse_temperature": inverse}, logits.shape[1])

    def _blend(self, images: Tensor, outputs: Outputs, partners: Tensor) -> tuple[Tensor, Tensor]:
        """The blends of each image with its partner, where their predictions differ, and their pseudo-labels."""
        mix, probs = self.settings["mix"], Scores(outputs.logits, None, True).check().matrix.softmax(1)
        predictions = probs.argmax(1)
        first = (predictions != predictions[partners]).nonzero()[:, 0]
        second = partners[first]
        labels = probs[second].lerp(probs[first], mix).argmax(1) if self.settings["soft"] else predictions[first]
        return mix * images[first] + (1 - mix) * images[second], labels
