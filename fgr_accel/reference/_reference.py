"""What a model's traffic looked like when it was calibrated."""

import json
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import nn

from fgr_accel._core.classes import warn_if_near_chance
from fgr_accel._core.files import StrPath, check_stamp, read_tensors, write_tensors
from fgr_accel._core.inference import split_calibrated
from fgr_accel.reference._head import Head, Linear
from fgr_accel.reference._opinion import fit_second_opinion
from fgr_accel.reference._sample import Sample, observe
from fgr_accel.reference._summary import FEWEST_FOR_A_MEAN, Summary
from fgr_accel.reference._temperature import scale_for_labels

FEWEST_FOR_REFERENCE = 30


class Reference:
    """Summary statistics of held-out images, which `check` and `adapt` compare traffic with.

    It holds means, variances and counts of the features that enter the model's last layer, and a copy of that layer.
    It holds no image, and no row for an image. It stays valid when a calibrator is folded into the model.

    Attributes:
        backbone_digest: A digest of the model's weights before its last layer, or None until it is fitted.
        estimated: True for that of an adapted model, which rests on the model's own probabilities and not on labels.

    Examples:
        >>> images, labels = torch.randn(100, 8), torch.arange(100) % 2
        >>> images[:, 0] += 4 * labels - 2
        >>> model = torch.nn.Linear(8, 1)
        >>> _ = model.load_state_dict({"weight": torch.eye(1, 8), "bias": torch.zeros(1)})
        >>> reference = Reference().fit(model, [(images, labels)])
        >>> reference.images, reference.accuracy > 0.9
        (100, True)
    """

    def __init__(self) -> None:
        self.backbone_digest: str | None = None
        self.estimated = False
        self._summary: Summary | None = None

    def fit(self, model: nn.Module, loader: Iterable[Any]) -> Self:
        """Run the model over labelled images that it was not trained on. They may have fitted its calibrator.

        Args:
            model: A classifier whose last layer is linear, or a `Calibrated` of one.
            loader: Batches of images and labels, as for `collect`. It needs 30 images, and 300 or more give better
                estimates. Of more than 4,000, a random sample is used.

        Returns:
            The reference itself.
        """
        sample, _ = observe(model, loader, labelled=True)
        vars(self).update(vars(reference_of(split_calibrated(model)[0], sample)))
        warn_if_near_chance(sample.with_labels().predictions.numpy(), sample.with_labels().labels.numpy())
        return self

    @property
    def statistics(self) -> Summary:
        """The stored statistics. Their layout is not part of the public interface."""
        if self._summary is None:
            raise ValueError("This Reference is not fitted. Call fit() first.")
        return self._summary

    @property
    def images(self) -> int:
        """The number of images that it sums up."""
        return self.statistics.images

    @property
    def accuracy(self) -> float:
        """The model's accuracy on them, without any calibrator."""
        return float(self.statistics.accuracy)

    def check_model(self, model: nn.Module) -> None:
        """Raise a ValueError unless the reference belongs to this model.

        Args:
            model: The classifier, or a `Calibrated` of it.
        """
        head = Head(split_calibrated(model)[0])
        if head.read().weight.shape != self.statistics.weight.shape or head.backbone_digest() != self.backbone_digest:
            raise ValueError(
                "The reference was made for other weights than this model's. Make it again after any training, or "
                "change of precision."
            )

    def save(self, path: StrPath) -> None:
        """Write the reference, atomically. `save_calibrated(..., reference=)` puts it into a checkpoint.

        Args:
            path: The safetensors file to write.
        """
        metadata = {"backbone": str(self.backbone_digest), "estimated": json.dumps(self.estimated)}
        write_tensors(path, "reference", vars(self.statistics), metadata)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read a reference. That of a checkpoint is `load_calibrated(folder).reference`.

        Args:
            path: A file that `save` wrote.

        Returns:
            The fitted reference.
        """
        tensors, header = read_tensors(path)
        check_stamp(header, "reference", path)
        reference = cls()
        try:
            reference._summary = Summary(**{name: tensor.clone() for name, tensor in tensors.items()})
            reference._summary.check()
            reference.backbone_digest, reference.estimated = header["backbone"], header["estimated"] == "true"
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged ({error}). Make the reference again.") from None
        return reference


def reference_of(network: nn.Module, sample: Sample) -> Reference:
    """The reference of `network` for the labelled images of `sample`, which are in random order."""
    sample, head, reference = sample.with_labels(), Head(network), Reference()
    if len(sample) < FEWEST_FOR_REFERENCE:
        raise ValueError(f"A reference needs {FEWEST_FOR_REFERENCE} labelled images, got {len(sample)}. Give more.")
    reference._summary, reference.backbone_digest = _summarise(head.read(), sample), head.backbone_digest()
    return reference


def _summarise(head: Linear, sample: Sample) -> Summary:
    features, labels, classes = sample.features, sample.labels, len(head.bias)
    logits, mean = head(features), features.mean(0)
    counts = torch.bincount(labels, minlength=classes).float()
    has_mean = counts >= FEWEST_FOR_A_MEAN
    sums = torch.zeros(classes, len(mean)).index_add_(0, labels, features)
    centres = torch.where(has_mean[:, None], sums / counts.clamp_min(1)[:, None], mean)
    summary = Summary(
        *head.scaled(scale_for_labels(logits, labels)),
        mean=mean,
        class_means=centres[has_mean],
        class_counts=counts,
        predicted_counts=torch.bincount(logits.argmax(1), minlength=classes).float(),
        within=(features - centres[labels]).square().sum(0) / (len(labels) - max(int(has_mean.sum()), 1)),
        spread=features.var(0).sum(),
        accuracy=(logits.argmax(1) == labels).float().mean(),
        cosine_scale=torch.tensor(0.0),
        teacher_scale=torch.tensor(1.0),
    )
    fit_second_opinion(summary, features, labels)
    return summary
