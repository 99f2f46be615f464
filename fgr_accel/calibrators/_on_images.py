"""The interface of calibrators that are fitted on a model and images."""

from collections.abc import Iterable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from fgr_accel._core.models import evaluating, weights_digest
from fgr_accel.calibrators._base import Calibrator, Rows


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
