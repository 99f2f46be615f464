"""Runs a model over a loader, and keeps what it gave for a random sample of bounded size."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from fgr_accel._core.arrays import IGNORE, class_indices, two_columns
from fgr_accel._core.inference import split_batch, split_calibrated, to_model
from fgr_accel._core.limits import MOST_IMAGES
from fgr_accel._core.models import evaluating, logits_of
from fgr_accel.reference._head import MULTILABEL_REFUSAL, Head, not_linear


@dataclass(frozen=True)
class Sample:
    """Some images of a loader, on the CPU.

    Attributes:
        features: The input of the model's last layer, [N, D].
        predictions: The classes [N] that the model serves, after any calibrator.
        confidences: Their probabilities [N].
        labels: The true classes [N], or −100.
        rows: Each image's place in the loader, [N].
    """

    features: Tensor
    predictions: Tensor
    confidences: Tensor
    labels: Tensor
    rows: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Self:
        return replace(self, **{name: values[index] for name, values in vars(self).items()})

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(torch.cat(columns) for columns in zip(*(vars(part).values() for part in parts), strict=True)))

    @classmethod
    def of(cls, features: Tensor, log_probs: Tensor, labels: Any = None, first_row: int = 0) -> Self:
        best, count = log_probs.max(1), len(features)
        if not (features.isfinite().all() and best.values.isfinite().all()):
            raise ValueError("The model gives NaN or infinite values. Its weights are damaged, or it overflows.")
        labels = torch.full((count,), IGNORE) if labels is None else labels
        labels = torch.tensor(class_indices(labels, "labels", count, log_probs.shape[1]))
        return cls(features, best.indices, best.values.exp(), labels, torch.arange(first_row, first_row + count))

    def with_labels(self) -> Self:
        return self[self.labels != IGNORE]


class Observer:
    """Runs a model, calibrated or not, on one batch at a time."""

    def __init__(self, model: nn.Module) -> None:
        self.network, self.calibrator = split_calibrated(model)
        if self.calibrator is not None and self.calibrator.task == "multilabel":
            raise ValueError(MULTILABEL_REFUSAL)
        self.head, self._checked = Head(self.network), False

    @torch.no_grad()
    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The features [N, D], the logits [N, K] and the served log-probabilities [N, K], on the CPU."""
        images = to_model(images, self.network)
        with evaluating(self.network), self.head.recording() as inputs:
            if self.calibrator is None:
                logits = two_columns(logits_of(self.network(images)))
                log_probs = logits.float().log_softmax(1)
            else:
                logits, log_probs, _ = self.calibrator.run(self.network, images)
        features, logits = self.head.features(inputs), two_columns(logits).float().cpu()
        if not self._checked:
            self._check_linear(features, logits)
        return features, logits, log_probs.float().cpu()

    def _check_linear(self, features: Tensor, logits: Tensor) -> None:
        """The tolerance allows for half precision."""
        linear = self.head.read()
        if features.shape != (len(logits), linear.weight.shape[1]) or len(linear.bias) != logits.shape[1]:
            raise not_linear(self.network)
        expected = linear(features)
        if (expected - logits).abs().max() > 0.03 * expected.abs().max() + 1e-3:
            raise not_linear(self.network)
        self._checked = True


def observe(model: nn.Module, loader: Iterable[Any], *, labelled: bool) -> tuple[Sample, int]:
    """At most `MOST_IMAGES` of the loader's images, drawn at random and in random order, and the count of all."""
    observer, generator = Observer(model), torch.Generator().manual_seed(0)
    parts: list[Sample] = []
    keys, total = torch.zeros(0, dtype=torch.float64), 0

    def thinned() -> tuple[Sample, Tensor]:
        kept = keys.argsort()[:MOST_IMAGES]
        return Sample.joined(parts)[kept], keys[kept]

    for batch in loader:
        images, labels, _ = split_batch(batch)
        features, _, log_probs = observer(images)
        parts.append(Sample.of(features, log_probs, labels if labelled else None, total))
        keys = torch.cat([keys, torch.rand(len(images), generator=generator, dtype=keys.dtype)])
        total += len(images)
        if len(keys) > 1.5 * MOST_IMAGES:
            sample, keys = thinned()
            parts = [sample]
    if not total:
        raise ValueError("The loader yielded no batch. Is it empty, or an iterator that is used up?")
    return thinned()[0], total
