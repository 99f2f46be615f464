"""What a model's traffic looked like when it was calibrated."""

import json
import warnings
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from fgr_accel._core.classes import warn_if_near_chance
from fgr_accel._core.files import StrPath, read_stamped, write_tensors
from fgr_accel._core.inference import split_calibrated
from fgr_accel.calibrators._prior_shift import temperature_and_bias
from fgr_accel.reference._estimate import fit_second_opinion
from fgr_accel.reference._familiarity import FEWEST_FOR_A_MEAN, MOST_MEANS, Familiarity
from fgr_accel.reference._head import Head, Linear
from fgr_accel.reference._moments import Moments, MomentSums
from fgr_accel.reference._numerics import group_means
from fgr_accel.reference._sample import Sample, batch_samples
from fgr_accel.reference._summary import Summary

FEWEST_FOR_REFERENCE = 30
GOOD_COUNT = 300  # of images, in a reference and in the traffic, from which estimates are steady
_BIAS_PULL = 0.4  # a class with one image or none then moves its bias by little
_MOST_IN_FULL_PRECISION = 1 << 18  # entries of a stored tensor
_EXTREME = 10  # times the median length
_PREFIX = "familiarity."


class Reference:
    """Summary statistics of held-out images, which single images and whole traffic are compared with.

    It holds means, variances and counts of the images' style and of the features that enter the model's last layer, and
    a copy of that layer. It holds no image, no row for an image, and no mean of fewer than three. It stays valid when a
    calibrator is folded into the model.

    Attributes:
        backbone_digest: A digest of the model's weights before its last layer, or None until it is fitted.
        estimated: True for that of an adapted model, which rests on the model's own probabilities and not on labels.
        accuracy_range: For such a one, the lowest and the highest accuracy that `adapt` found possible; or None.
        familiarity: The module behind `Calibrated.familiar`. None if the reference comes from a file of version 1,
            which cannot judge single images.
        moments: Those of the model's normalisation layers, with which `adapt` corrects these layers; or None.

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
        self.accuracy_range: tuple[float, float] | None = None
        self.familiarity: Familiarity | None = None
        self.moments: Moments | None = None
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
        sums = MomentSums()
        sample = Sample.drawn(batch_samples(model, loader, labelled=True, run=sums.run)).with_labels()
        vars(self).update(vars(reference_of(split_calibrated(model)[0], sample, sums.moments())))
        warn_if_near_chance(sample.predictions.numpy(), sample.labels.numpy())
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
        metadata["accuracy_range"] = json.dumps(self.accuracy_range)
        tensors = vars(self.statistics) | (self.familiarity.state_dict(prefix=_PREFIX) if self.familiarity else {})
        if self.moments is not None:
            tensors |= {f"moments.{name}": tensor for name, tensor in vars(self.moments).items()}
        write_tensors(path, "reference", {name: _compact(tensor) for name, tensor in tensors.items()}, metadata)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read a reference. That of a checkpoint is `load_calibrated(folder).reference`.

        Args:
            path: A file that `save` wrote.

        Returns:
            The fitted reference.
        """
        tensors, header = read_stamped(path, "reference")
        reference = cls()
        try:
            tensors = {name: tensor.to(torch.float32, copy=True) for name, tensor in tensors.items()}
            if not all(tensor.isfinite().all() for tensor in tensors.values()):
                raise ValueError("it holds NaN or infinite values")
            if int(header["format_version"]) == 1:
                counts = tensors["class_counts"] + 0.5
                tensors |= {"class_shares": counts / counts.sum(), "served_accuracy": tensors["accuracy"].clone()}
            parts = {
                name.removeprefix(_PREFIX): tensors.pop(name) for name in list(tensors) if name.startswith(_PREFIX)
            }
            if "moments.means" in tensors:
                reference.moments = Moments(tensors.pop("moments.means"), tensors.pop("moments.deviations"))
                reference.moments.check(len(tensors["bias"]))
            reference._summary = Summary(**{"opinion_ratios": torch.ones(2)} | tensors)
            reference._summary.check()
            reference.familiarity = Familiarity(tensors["weight"], parts) if parts else None
            reference.backbone_digest, reference.estimated = header["backbone"], header["estimated"] == "true"
            if (ends := json.loads(header.get("accuracy_range", "null"))) is not None:
                reference.accuracy_range = float(ends[0]), float(ends[1])
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged ({error}). Make the reference again.") from None
        return reference


def reference_of(network: nn.Module, sample: Sample, moments: Moments | None = None) -> Reference:
    """The reference of `network`, from what it gave for labelled images."""
    head, reference = Head(network), Reference()
    sample, layer = _without_extremes(sample.with_labels()), head.read()
    if len(sample) < FEWEST_FOR_REFERENCE:
        raise ValueError(f"A reference needs {FEWEST_FOR_REFERENCE} labelled images, got {len(sample)}. Give more.")

    # Classes with too few images for a mean share one. If even that would give an image away, they have none.
    counts = torch.bincount(sample.labels, minlength=len(layer.bias))
    has_mean = counts >= FEWEST_FOR_A_MEAN
    has_mean &= has_mean.sum() <= MOST_MEANS
    groups = sample.labels.where(has_mean[sample.labels], len(counts))
    is_hidden = torch.bincount(groups)[groups] >= FEWEST_FOR_A_MEAN
    with warnings.catch_warnings(action="ignore"):  # they advise on a calibrator
        scale, bias = temperature_and_bias(layer(sample.features), sample.labels, _BIAS_PULL)
    reference._summary = _summarise(layer, scale, bias.float(), sample, has_mean, is_hidden)
    unbiased = Linear(reference._summary.weight, layer.bias * scale)  # or a rare class would be an unfamiliar one
    reference.familiarity = Familiarity.fit(unbiased, sample[is_hidden], groups[is_hidden])
    reference.backbone_digest, reference.moments = head.backbone_digest(), moments
    return reference


def _without_extremes(sample: Sample) -> Sample:
    """An image of far too large a scale would make up the means and the variances by itself."""
    for name in ("features", "style"):
        lengths = getattr(sample, name).norm(dim=1)
        if len(sample) and lengths.median() > 0:
            sample = sample[lengths <= _EXTREME * lengths.median()]
    return sample


def _summarise(layer: Linear, scale: float, bias: Tensor, sample: Sample, has_mean: Tensor, rows: Tensor) -> Summary:
    """Only the features in the mask `rows` are summed up."""
    head = Linear(layer.weight * scale, layer.bias * scale + bias)
    logits, features, labels = head(sample.features), sample.features[rows], sample.labels[rows]
    counts, mean = torch.bincount(sample.labels, minlength=len(bias)).float(), features.mean(0)
    centres = mean.repeat(len(bias), 1)
    centres[has_mean] = group_means(features[has_mean[labels]], labels[has_mean[labels]])
    # The more classes were seen only once, the more of them may be missing by chance (Good and Turing).
    shares = logits.softmax(1).sum(0) + (counts == 1).float().mean() + 1e-3
    summary = Summary(
        *head,
        mean=mean,
        class_means=centres[has_mean],
        class_counts=counts,
        class_shares=shares / shares.sum(),
        predicted_counts=torch.bincount(logits.argmax(1), minlength=len(bias)).float(),
        within=(features - centres[labels]).square().sum(0) / (len(labels) - max(int(has_mean.sum()), 1)),
        spread=features.var(0).sum(),
        accuracy=(layer(sample.features).argmax(1) == sample.labels).float().mean(),
        served_accuracy=(sample.predictions == sample.labels).float().mean(),
        cosine_scale=torch.tensor(0.0),
        teacher_scale=torch.tensor(1.0),
        opinion_ratios=torch.ones(2),
    )
    fit_second_opinion(summary, features, labels)
    return summary


def _compact(tensor: Tensor) -> Tensor:
    """A large tensor in half precision: float16, which has more digits, if its values are within that one's range."""
    if tensor.numel() <= _MOST_IN_FULL_PRECISION:
        return tensor
    return tensor.half() if 1e-3 < tensor.abs().max() < 6e4 else tensor.bfloat16()
