"""A calibrator that treats the images that have changed apart from the familiar ones."""

import functools
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fgr_accel._core.devices import beside
from fgr_accel.calibrators._base import CalibratedOutput, Calibrator
from fgr_accel.calibrators._on_images import logits_are_not_enough
from fgr_accel.calibrators._tensors import keep_top
from fgr_accel.reference._familiarity import Familiarity
from fgr_accel.reference._recording import recorder

# A small change must still be clear of the old images, which spread along it by up to half of this, or as the traffic.
_CLEAR_OF_OLD, _DEVIATIONS = 5.0, 2.3


class ChangedImages(Calibrator, kind="changed_images"):
    """A model's earlier calibrator, and after it a temperature and biases for the changed images alone.

    `adapt` makes it. It has its own copy of what is familiar, so it stays the same when the checkpoint's reference is
    replaced. `changed_images` says which images count as changed.

    Args:
        base: The earlier calibrator.
        overall: The nearest linear calibrator, which treats all images alike and can be folded. None if there is none.
    """

    reads_model = True
    inverse_temperature: Tensor
    bias: Tensor
    direction: Tensor

    def __init__(self, base: Calibrator, overall: Calibrator | None = None) -> None:
        super().__init__()
        self.base, self.overall, self.gives_unfamiliarity = base, overall, base.gives_unfamiliarity
        self.known = nn.ModuleDict({"style": nn.Module(), "content": nn.Module()})  # a file's tensors go into these

    @property
    def preserves_prediction(self) -> bool:  # type: ignore[override]
        return self.base.preserves_prediction and not self.bias.any()

    def remember(self, familiarity: Familiarity, direction: Tensor) -> None:
        """Without this, all images count as changed."""
        self.register_buffer("direction", direction.clone())
        for name, tensor in familiarity.named_buffers():
            owner, _, leaf = name.rpartition(".")
            self.known.get_submodule(owner).register_buffer(leaf, tensor.clone())
        vars(self).pop("familiarity", None)

    @functools.cached_property
    def familiarity(self) -> Familiarity | None:
        tensors = self.known.state_dict()
        return Familiarity(tensors["weight"], tensors) if tensors else None

    def is_changed(self, recorded: Mapping[str, Tensor]) -> Tensor:
        """A mask [N], from what the reference's `recorder` gave."""
        if self.familiarity is None:
            return torch.ones_like(recorded["features"][:, 0], dtype=torch.bool)
        return changed_images(self.familiarity, self.direction, recorded)

    def repaired(self, log_probs: Tensor, recorded: Mapping[str, Tensor]) -> Tensor:
        """The earlier calibrator's `log_probs` [N, K], with new ones for the changed images."""
        scores = log_probs * beside(self.inverse_temperature, log_probs) + beside(self.bias, log_probs)
        new = keep_top(scores.log_softmax(1), scores.argmax(1, keepdim=True), logarithms=True)
        return torch.where(self.is_changed(recorded)[:, None], new, log_probs)

    def run(self, model: nn.Module, *args: Any, **kwargs: Any) -> CalibratedOutput:
        with recorder(model)() as recorded:
            output = self.base.run(model, *args, **kwargs)
        return output._replace(log_probs=self.repaired(output.log_probs, recorded))

    def forward(self, *_: Any, **__: Any) -> NoReturn:
        """Refuse logits, which are not enough. Use `run`, or `Calibrated`."""
        raise logits_are_not_enough(self)

    def for_folding(self) -> Calibrator:
        """What a save with `fold=True` stores in its place."""
        return self if self.overall is None else self.overall

    def check_preprocessing(self, *preprocessing: Any) -> None:
        self.base.check_preprocessing(*preprocessing)

    def summary(self) -> str:
        return f"{self.base.summary()}; then temperature {1 / float(self.inverse_temperature):.4g} for changed images"

    def _trial(self) -> Tensor:
        if (familiarity := self.familiarity) is None:
            return self.bias * self.inverse_temperature
        recorded = {"features": familiarity.content.centre[None].cpu(), "style": familiarity.style.centre[None].cpu()}
        return self.repaired(torch.zeros(1, self.num_classes or 0), recorded)


def changed_images(familiarity: Familiarity, direction: Tensor, recorded: Mapping[str, Tensor]) -> Tensor:
    """A mask [N] of the images whose style lies past 1 along `direction`, or that are stranger than 99% of old ones."""
    style, strangeness = _style_residuals(familiarity, recorded), familiarity.strangeness(recorded)
    return ((style * beside(direction, style)).sum(1) > 1) | (strangeness > beside(familiarity.edges[0, -1], style))


def direction_of_change(familiarity: Familiarity, recorded: Mapping[str, Tensor]) -> Tensor:
    """Weights [S] for the style, which give the old images about 0 and the changed ones of this traffic about 2.

    They tell one known change from the old images far better than strangeness, which must allow for any change.
    """
    style = _style_residuals(familiarity, recorded)
    direction = F.normalize(style.mean(0), dim=0)
    along = style @ direction
    half_way = float(along[~familiarity(recorded)].median().nan_to_num()) / 2
    return direction / max(half_way, min(_CLEAR_OF_OLD, _DEVIATIONS * float(along.std())), 1e-6)


def _style_residuals(familiarity: Familiarity, recorded: Mapping[str, Tensor]) -> Tensor:
    """Each image's style less that of the nearest class, [N, S], in the reference's standard deviations."""
    return familiarity.style.residuals(familiarity.style.whitened(familiarity.style_of(recorded)))[0]
