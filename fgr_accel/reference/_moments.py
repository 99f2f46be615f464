"""The moments of a model's normalisation layers for each class, and the weights that restore them on other images."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fgr_accel._core.arrays import two_columns
from fgr_accel._core.inference import Outputs, Recorder, run_model, split_calibrated
from fgr_accel._core.models import unwrap
from fgr_accel.reference._familiarity import FEWEST_FOR_A_MEAN
from fgr_accel.reference._recording import channels_last, mean_and_square

_KINDS = ("BatchNorm", "LayerNorm", "GroupNorm", "InstanceNorm")
_MOST_ENTRIES = 1_000_000  # classes × channels. Past this all classes share their moments, which keeps the file small.
_POSITIONS = 128  # of a feature map. The moments are averaged over many images, so a few of each are enough.


class Correction(NamedTuple):
    """The output of the layer called `name` becomes scale × output + shift, with one value [C] for each channel."""

    name: str
    scale: Tensor
    shift: Tensor

    @torch.no_grad()
    def write(self, network: nn.Module) -> None:
        layer: Any = unwrap(network).get_submodule(self.name)
        layer.weight.copy_(layer.weight * self.scale)
        layer.bias.copy_(layer.bias * self.scale + self.shift)


@dataclass
class Moments:
    """What leaves a model's normalisation layers on a reference's images, in the order in which the layers run.

    Attributes:
        means: The mean of each of the C channels for each class, [K, C]; or [1, C] for all classes together.
        deviations: The standard deviations, likewise.
    """

    means: Tensor
    deviations: Tensor

    def check(self, classes: int) -> None:
        """Raise a ValueError unless the tensors fit together, as they may not in a file."""
        if self.means.ndim != 2 or self.means.shape != self.deviations.shape or len(self.means) not in (1, classes):
            raise ValueError("its moments have another shape than they should")

    def corrections(self, network: nn.Module, batches: Iterable[Tensor], prevalence: Tensor) -> list[Correction]:
        """What gives each layer the moments that the reference's images would have at this `prevalence` [K].

        A layer is measured with all earlier ones corrected, so the first few corrections can be used without the rest.
        One pass does it, which corrects each batch by the moments so far. The `batches` must be in random order.
        """
        weights = prevalence if len(self.means) > 1 else torch.ones(1)
        mean = weights @ self.means
        variance = weights @ (self.deviations.square() + (self.means - mean).square())
        sums: dict[str, tuple[Tensor, int]] = {}
        found: dict[str, Correction] = {}

        def correct(name: str, channels: slice, values: Tensor, moments: Tensor) -> None:
            if channels.stop > len(mean):
                raise ValueError("The model's layers did not run as they did for its reference. Make that again.")
            total, count = sums.get(name, (0, 0))
            sums[name] = total, count = total + moments.sum(0), count + len(moments)
            own_mean, own_square = total / count
            wanted = variance[channels].to(total)
            floor = 1e-3 * wanted.mean() + 1e-12  # a channel that is nearly constant keeps its scale
            scale = ((wanted + floor) / ((own_square - own_mean.square()).clamp_min(0) + floor)).sqrt()
            found[name] = Correction(name, scale, mean[channels].to(total) - scale * own_mean)
            values.mul_(scale).add_(found[name].shift)

        for _ in run_model(network, batches, record=lambda: _watching(network, correct)):
            pass
        return list(found.values())


class MomentSums:
    """Sums up a model's `Moments` during the pass over labelled images that makes its reference."""

    def __init__(self) -> None:
        self._sums: Tensor | None = None

    def run(self, model: nn.Module, batches: Iterable[Any], *, record: Recorder, **options: Any) -> Iterator[Outputs]:
        """Call this in place of `run_model`."""

        @contextlib.contextmanager
        def with_moments() -> Iterator[dict[str, Tensor]]:
            parts: list[Tensor] = []
            with record() as recorded, _watching(split_calibrated(model)[0], lambda *seen: parts.append(seen[-1])):
                yield recorded
            if parts:
                recorded["moments"] = torch.cat(parts, 2)

        for outputs in run_model(model, batches, record=with_moments, **options):
            moments, labels = outputs.recorded.pop("moments", None), outputs.labels
            if moments is not None and labels is not None and labels.numel() == len(moments):
                self._add(moments, labels.flatten().long(), two_columns(outputs.logits).shape[1])
            yield outputs

    def moments(self) -> Moments | None:
        """None for a model without normalisation layers. No row rests on fewer than three images."""
        if self._sums is None:
            return None
        sums, counts = self._sums.clone(), self._counts.clone()
        is_rare = counts < FEWEST_FOR_A_MEAN
        shared = is_rare if counts[is_rare].sum() >= FEWEST_FOR_A_MEAN else ~is_rare
        sums[is_rare], counts[is_rare] = sums[shared].sum(0), counts[shared].sum()
        means, squares = (sums / counts[:, None, None]).unbind(1)
        moments = Moments(means.float(), (squares - means.square()).clamp_min(0).sqrt().float())
        return moments if moments.deviations.isfinite().all() else None

    def _add(self, moments: Tensor, labels: Tensor, classes: int) -> None:
        if self._sums is None:
            groups = classes if classes * moments.shape[2] <= _MOST_ENTRIES else 1
            self._sums, self._counts = torch.zeros(groups, *moments.shape[1:]).double(), torch.zeros(groups).long()
        is_known = (labels >= 0) & (labels < classes)
        rows = labels[is_known].clamp_max(len(self._counts) - 1)
        self._sums.index_add_(0, rows, moments[is_known].double())
        self._counts += torch.bincount(rows, minlength=len(self._counts))


@contextlib.contextmanager
def _watching(network: nn.Module, receive: Callable[[str, slice, Tensor, Tensor], None]) -> Iterator[dict[str, Tensor]]:
    """During one forward pass, hand over each layer's output when it first runs.

    `receive` gets the layer's name, the place of its channels among all, a view of the output with the channels last,
    and each image's means and mean squares [N, 2, C].
    """
    seen: dict[str, Tensor] = {}

    def hook_for(name: str, layer: nn.Module) -> Callable[..., None]:
        def hook(_module: nn.Module, _inputs: Any, output: Tensor) -> None:
            # A layer that gets windows or a sequence first has no row for each image.
            if name not in seen and len(output) == len(next(iter(seen.values()), output)):
                values = channels_last(layer, output)
                start = sum(moments.shape[2] for moments in seen.values())
                seen[name] = torch.stack(mean_and_square(values, _POSITIONS), 1)
                receive(name, slice(start, start + values.shape[2]), values, seen[name])

        return hook

    with contextlib.ExitStack() as hooks:
        for name, layer in _affine_layers(network).items():
            # timm joins a normalisation with its activation, and passes the output between them through `drop`.
            hooks.enter_context(getattr(layer, "drop", layer).register_forward_hook(hook_for(name, layer)))
        yield {}


def _affine_layers(network: nn.Module) -> Mapping[str, nn.Module]:
    return {
        name: layer
        for name, layer in unwrap(network).named_modules()
        if any(kind in type(layer).__name__ for kind in _KINDS)
        and all(getattr(getattr(layer, part, None), "ndim", 0) == 1 for part in ("weight", "bias"))
    }
