"""The statistics that a `Reference` holds."""

from dataclasses import dataclass

from torch import Tensor

from fgr_accel.reference._familiarity import FEWEST_FOR_A_MEAN
from fgr_accel.reference._head import Linear


@dataclass
class Summary:
    """Labelled images of K classes, summed up by their D features.

    Attributes:
        weight: With `bias`, the model's last layer under a temperature and biases fitted to them, [K, D].
        bias: [K].
        mean: The mean features, [D].
        class_means: Those of each class that `has_mean`, in order. With very many classes, none has.
        class_counts: The images of each class, [K].
        class_shares: The prevalence [K] that the layer is calibrated for. No class has 0.
        predicted_counts: The images that the layer puts in each class, [K].
        within: Each feature's variance about the class means, [D].
        spread: The sum of the features' variances.
        accuracy: The share of the images that the model got right without a calibrator.
        served_accuracy: The same with the calibrator that it had.
        cosine_scale: What turns the cosines to the class means into logits. 0 unless every class has a mean.
        teacher_scale: The inverse temperature of the second opinion.
        opinion_ratios: What brings the support of that opinion, and that of neighbours, to the mean confidence, [2].
    """

    weight: Tensor
    bias: Tensor
    mean: Tensor
    class_means: Tensor
    class_counts: Tensor
    class_shares: Tensor
    predicted_counts: Tensor
    within: Tensor
    spread: Tensor
    accuracy: Tensor
    served_accuracy: Tensor
    cosine_scale: Tensor
    teacher_scale: Tensor
    opinion_ratios: Tensor

    @property
    def head(self) -> Linear:
        return Linear(self.weight, self.bias)

    @property
    def images(self) -> int:
        return round(float(self.class_counts.sum()))

    @property
    def has_mean(self) -> Tensor:
        return (self.class_counts >= FEWEST_FOR_A_MEAN) & (len(self.class_means) > 0)

    @property
    def scale(self) -> Tensor:
        """Each feature's standard deviation within the classes. A floor keeps a nearly dead one from dominating."""
        return (self.within + 0.1 * self.within.mean()).sqrt().clamp_min(1e-12)

    def check(self) -> None:
        """Raise a ValueError unless the tensors fit together, as they may not in a file."""
        classes, width = self.weight.shape
        shapes = dict.fromkeys(("bias", "class_counts", "class_shares", "predicted_counts"), (classes,))
        shapes |= dict.fromkeys(("mean", "within"), (width,)) | {"opinion_ratios": (2,)}
        for name, tensor in vars(self).items():
            expected = {"weight": (classes, width), "class_means": (int(self.has_mean.sum()), width), **shapes}
            if tensor.shape != expected.get(name, ()):
                raise ValueError(f"its {name} has another shape than it should")
