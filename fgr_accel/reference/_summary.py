"""The statistics that a `Reference` holds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fgr_accel.reference._head import Linear

FEWEST_FOR_A_MEAN = 3  # the mean of fewer images would come close to giving away one of them


@dataclass
class Summary:
    """Labelled images of K classes, summed up by their D features.

    Attributes:
        weight: With `bias`, the model's last layer under its fitted temperature, [K, D].
        bias: [K].
        mean: The mean features, [D].
        class_means: Those of each class that `has_mean`, in order.
        class_counts: The images of each class, [K].
        predicted_counts: The images that the layer puts in each class, [K].
        within: Each feature's variance about the class means, [D].
        spread: The sum of the features' variances.
        accuracy: The share of the images that the layer got right.
        cosine_scale: What turns the cosines to the class means into logits. 0 unless every class has a mean.
        teacher_scale: The inverse temperature of the second opinion.
    """

    weight: Tensor
    bias: Tensor
    mean: Tensor
    class_means: Tensor
    class_counts: Tensor
    predicted_counts: Tensor
    within: Tensor
    spread: Tensor
    accuracy: Tensor
    cosine_scale: Tensor
    teacher_scale: Tensor

    @property
    def head(self) -> Linear:
        return Linear(self.weight, self.bias)

    @property
    def images(self) -> int:
        return round(float(self.class_counts.sum()))

    @property
    def has_mean(self) -> Tensor:
        return self.class_counts >= FEWEST_FOR_A_MEAN

    @property
    def class_shares(self) -> Tensor:
        """With half an image added to each class, so that none is impossible."""
        return (self.class_counts + 0.5) / (self.class_counts + 0.5).sum()

    @property
    def scale(self) -> Tensor:
        """Each feature's standard deviation within the classes. A floor keeps a nearly dead one from dominating."""
        return (self.within + 0.1 * self.within.mean()).sqrt().clamp_min(1e-12)

    def check(self) -> None:
        """Raise a ValueError unless the tensors fit together, as they may not in a file."""
        classes, width = self.weight.shape
        shapes = dict.fromkeys(("bias", "class_counts", "predicted_counts"), (classes,))
        shapes |= dict.fromkeys(("mean", "within"), (width,))
        for name, tensor in vars(self).items():
            expected = {"weight": (classes, width), "class_means": (int(self.has_mean.sum()), width), **shapes}
            if tensor.shape != expected.get(name, ()) or tensor.dtype != torch.float32 or not tensor.isfinite().all():
                raise ValueError(f"its {name} has another shape or type than it should, or is not finite")
