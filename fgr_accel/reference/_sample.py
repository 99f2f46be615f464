"""What a model gave for a random sample of images, of bounded size."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from fgr_accel._core.arrays import IGNORE, NO_CLASS, class_indices, two_columns, vector
from fgr_accel._core.inference import Outputs, SharedBatches, holds_images, run_model, split_batch, split_calibrated
from fgr_accel._core.limits import MOST_IMAGES
from fgr_accel.reference._head import MULTILABEL_REFUSAL, Head
from fgr_accel.reference._recording import recorder


@dataclass(frozen=True)
class Sample:
    """Some images of a loader, on the CPU.

    Attributes:
        features: The input of the model's last layer, [N, D].
        style: The moments of its first layers, [N, S]. S is 0 for a model that has no such layers.
        log_probs: The log-probabilities [N, K] that the model serves, after any calibrator.
        labels: The true classes [N], `NO_CLASS`, or `IGNORE` where they are not known.
        rows: Each image's place in the loader, [N].
    """

    features: Tensor
    style: Tensor
    log_probs: Tensor
    labels: Tensor
    rows: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Self:
        return replace(self, **{name: values[index] for name, values in vars(self).items()})

    @classmethod
    def of(cls, outputs: Outputs, first_row: int = 0) -> Self:
        """The rows of `outputs` that have features, which are its first ones."""
        features = outputs.recorded["features"].float()
        count, style = len(features), outputs.recorded.get("style", features[:, :0])
        served = two_columns(outputs.logits).log_softmax(1) if outputs.log_probs is None else outputs.log_probs
        if not (features.isfinite().all() and style.isfinite().all() and served.amax(1).isfinite().all()):
            raise ValueError("The model gives NaN or infinite values. Its weights are damaged, or it overflows.")
        labels = torch.full((count,), IGNORE)
        if outputs.labels is not None:
            given = torch.tensor(vector(outputs.labels, "labels", len(served)))
            known = class_indices(given.where(given.double() != NO_CLASS, 0), "labels", None, served.shape[1])
            labels = torch.tensor(known).where(given.double() != NO_CLASS, NO_CLASS)[:count]
        return cls(features, style.float(), served[:count].float(), labels, torch.arange(count) + first_row)

    @classmethod
    def drawn(cls, parts: Iterable[Self]) -> Self:
        """At most `MOST_IMAGES` of the parts' images, at random and in random order. Few more are held at a time."""
        held: list[Self] = []
        for part in parts:
            held.append(part)
            if sum(map(len, held)) > 1.5 * MOST_IMAGES:
                held = [cls._thinned(held)]
        return cls._thinned(held)

    @classmethod
    def _thinned(cls, parts: Sequence[Self]) -> Self:
        """Each place has a random key of its own, so a sample of samples is the sample of all their images."""
        joined = cls(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))
        keys = torch.rand(int(joined.rows.max()) + 1, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        return joined[keys[joined.rows].argsort()[:MOST_IMAGES]]

    @property
    def recorded(self) -> dict[str, Tensor]:
        """As `recorder` gave it, for `Familiarity`."""
        return {"features": self.features, "style": self.style}

    @property
    def predictions(self) -> Tensor:
        """The classes [N] that the model serves."""
        return self.log_probs.argmax(1)

    @property
    def confidences(self) -> Tensor:
        """Their probabilities [N]."""
        return self.log_probs.amax(1).exp()

    def with_labels(self) -> Self:
        """The images that are known to show one of the model's classes."""
        return self[self.labels >= 0]


def batch_samples(model: nn.Module, loader: Iterable[Any], *, labelled: bool, run: Any = run_model) -> Iterator[Sample]:
    """Run a model, calibrated or not, over the loader. Without `labelled`, no label is read."""
    network, calibrator = split_calibrated(model)
    if calibrator is not None and calibrator.task == "multilabel":
        raise ValueError(MULTILABEL_REFUSAL)
    head, first_row = Head(network), 0
    if not labelled and not isinstance(loader, SharedBatches):
        loader = (split_batch(batch)[0] if holds_images(batch) else batch for batch in loader)
    for index, outputs in enumerate(run(model, loader, record=recorder(network))):
        if not index:
            head.check_gives(outputs.logits, outputs.recorded.get("features"))
        yield (sample := Sample.of(outputs if labelled else replace(outputs, labels=None), first_row))
        first_row += len(sample)
