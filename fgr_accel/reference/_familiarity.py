"""How unlike a reference's images each single image is.

An image gets three scores. Two are Mahalanobis distances to the nearest class mean: of its style, and of its features
scaled to unit length. The third is how little its largest logit stands out. Each is
scaled by its spread over the reference, and their soft sum is the image's strangeness.
"""

import contextlib
import math
from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fgr_accel.reference._head import Linear
from fgr_accel.reference._numerics import group_means, leading_directions, stratified_folds
from fgr_accel.reference._sample import Sample

FEWEST_FOR_A_MEAN = 3  # the mean of fewer images would come close to giving away one of them
MOST_MEANS = 256  # which keeps the file small
UNFAMILIAR = 0.05  # the fraction of ordinary images that count as unfamiliar
TAILS = (0.7, 0.5, 0.35, 0.2, 0.1, UNFAMILIAR, 0.025, 0.01)  # the fractions of them that lie beyond each bin's edge
_FOLDS, _MOST_DIRECTIONS, _IMAGES_FOR_EACH_DIRECTION = 10, 32, 8
_FEWEST_FOR_A_WIDTH = 8
_SHAPES = {"centre": "D", "scale": "D", "directions": "DR", "shrink": "R", "means": "GD", "widths": "G", "radius": ""}


class Gaussians(nn.Module):
    """Vectors [N, D] about the means of a few groups, with one covariance for all.

    The covariance has a few leading directions and one variance for the rest. A full one would span the very images
    that it was fitted to. `means` [G, D] are whitened, and `radius` bounds what one image can add to a mean. A
    group's entry in `widths` [G] is the logarithm of how much wider it is than most, or 0.
    """

    centre: Tensor
    scale: Tensor
    directions: Tensor
    shrink: Tensor
    means: Tensor
    widths: Tensor
    radius: Tensor

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        sizes: dict[str, int] = {}
        for name, axes in _SHAPES.items():
            if any(sizes.setdefault(axis, size) != size for axis, size in zip(axes, tensors[name].shape, strict=True)):
                raise ValueError(f"its {name} has another shape than it should")
            self.register_buffer(name, tensors[name])

    @classmethod
    def fit(cls, values: Tensor, groups: Tensor, shaping: Tensor, *, standardise: bool) -> Self:
        """The means are those of all rows, and the covariance is that of the rows in the mask `shaping`."""
        groups, centre, width = groups.unique(return_inverse=True)[1], values.mean(0), values.shape[1]
        scale = values[shaping].std(0) if standardise else torch.ones(width)
        scale = scale + 0.01 * scale.median() + 1e-6  # a floor keeps a nearly dead channel from dominating
        values = (values - centre) / scale
        residuals = (values - group_means(values, groups)[groups])[shaping]
        # Without this, one odd image could be a direction of its own, and be given away.
        residuals = _clipped(residuals, residuals.norm(dim=1).quantile(0.8)) / math.sqrt(len(residuals))
        rank = min(_MOST_DIRECTIONS, len(residuals) // _IMAGES_FOR_EACH_DIRECTION, width // 2)
        deviations, directions = leading_directions(residuals, min(rank + 8, width))
        total, deviations, directions = residuals.square().sum(), deviations[:rank], directions[:, :rank]
        rest = ((total - deviations.square().sum()).clamp_min(1e-3 * total) / (width - rank) + 1e-10).sqrt()
        shrink = 1 - rest / deviations.clamp_min(rest)

        whitened = (values - values @ directions * shrink @ directions.T) / rest
        means = group_means(whitened, groups)
        radius = 1.3 * (whitened - means[groups]).norm(dim=1).median()
        fitted = cls(
            centre=centre,
            scale=scale * rest,
            directions=directions,
            shrink=shrink,
            means=means,
            widths=torch.zeros(len(means)),
            radius=radius,
        )
        fitted.means = group_means(fitted.bounded(whitened), groups)
        return fitted

    def whitened(self, values: Tensor) -> Tensor:
        centre, scale, directions, shrink = (
            tensor.to(values) for tensor in (self.centre, self.scale, self.directions, self.shrink)
        )
        values = (values - centre) / scale
        return values - values @ directions * shrink @ directions.T

    def residuals(self, whitened: Tensor) -> tuple[Tensor, Tensor]:
        """Each row less its nearest mean, and that mean's group."""
        means = self.means.to(whitened)
        nearest = (whitened @ means.T - means.square().sum(1) / 2).argmax(1)
        return whitened - means[nearest], nearest

    def bounded(self, whitened: Tensor) -> Tensor:
        """The rows, each pulled to within `radius` of its nearest mean."""
        residuals, _ = self.residuals(whitened)
        return whitened - residuals + _clipped(residuals, self.radius)

    def forward(self, values: Tensor) -> Tensor:
        """The logarithm of the squared Mahalanobis distance to the nearest mean, less that group's width, [N]."""
        residuals, nearest = self.residuals(self.whitened(values))
        return (residuals.square().mean(1) + 1e-3).log() - self.widths.to(values)[nearest]


class Familiarity(nn.Module):
    """Call it on what `recorder` gave, to get a mask [N] of the images that are like the reference's.

    About 95% of new images of the reference's kind are familiar. It works on the device of its input, passes
    `torch.export`, and has its own copy of the last layer, so that folding a calibrator in changes nothing.

    Attributes:
        style: The reference's style. For a model that records none, it is that of the features as they are.
        content: The reference's features at unit length.
        edges: For the strangeness and for the logits' score, the values [2, B] beyond which `TAILS` of it lie.
        counts: The reference's images of each class in each bin of those two scores, [K, 2, B + 1].
    """

    weight: Tensor
    bias: Tensor
    has_style: Tensor
    middle: Tensor
    spread: Tensor
    edges: Tensor
    counts: Tensor

    def __init__(self, weight: Tensor, tensors: Mapping[str, Tensor]) -> None:
        """`tensors` are as `state_dict` gives them. The last layer's `weight` is stored once, by the reference."""
        super().__init__()
        self.style, self.content = (
            Gaussians(**{name: tensors[f"{part}.{name}"] for name in _SHAPES}) for part in ("style", "content")
        )
        self.register_buffer("weight", weight, persistent=False)
        shapes = {"bias": (len(weight),), "has_style": (), "middle": (3,), "spread": (3,), "edges": (2, len(TAILS))}
        for name, shape in (shapes | {"counts": (len(weight), 2, len(TAILS) + 1)}).items():
            if tensors[name].shape != shape:
                raise ValueError(f"its {name} has another shape than it should")
            self.register_buffer(name, tensors[name])
        self._style_key = "style" if self.has_style else "features"

    @classmethod
    def fit(cls, head: Linear, sample: Sample, groups: Tensor) -> Self:
        """Fit to labelled images in random order. `groups` [N] says which of them share a mean.

        The distances of fitted images are far too small, so each image is scored by a fit without it. The fit that is
        kept has a covariance from as many images as those, or new images would seem more ordinary than the reference's.
        """
        style, content = sample.style if sample.style.numel() else sample.features, _unit(sample.features)
        folds = stratified_folds(groups, _FOLDS)
        scores = _flatness(head(sample.features))[:, None].repeat(1, 3)
        tensors: dict[str, Tensor] = {}
        for column, (name, values) in enumerate({"style": style, "content": content}.items()):
            for held in (folds == fold for fold in range(_FOLDS)):
                others = Gaussians.fit(values[~held], groups[~held], ~held[~held], standardise=name == "style")
                scores[held, column] = others(values[held])
            kept = Gaussians.fit(values, groups, folds > 0, standardise=name == "style")
            nearest = kept.residuals(kept.whitened(values))[1]
            kept.widths = _widths(scores[:, column], nearest, len(kept.means))
            scores[:, column] -= kept.widths[nearest]
            tensors |= kept.state_dict(prefix=f"{name}.")

        middle = scores.quantile(0.5, dim=0)
        spread = (scores.quantile(0.9, dim=0) - middle).clamp_min(0.01 + 0.01 * middle.abs())
        tested = _tested((scores - middle) / spread)
        ranks = [min(math.ceil((len(sample) + 1) * (1 - tail)), len(sample)) - 1 for tail in TAILS]
        edges = tested.sort(0).values[ranks].T + 1e-3  # rounding must not decide between copies of an image
        counts = torch.zeros(len(head.bias), 2, len(TAILS) + 1).index_add_(0, sample.labels, _bins(tested, edges))
        tensors |= {"bias": head.bias, "has_style": torch.tensor(float(sample.style.numel() > 0))}
        return cls(head.weight, tensors | {"middle": middle, "spread": spread, "edges": edges, "counts": counts})

    def style_of(self, recorded: Mapping[str, Tensor]) -> Tensor:
        """The vectors [N, S] that `style` describes."""
        if self._style_key not in recorded or recorded[self._style_key].shape[1] != len(self.style.centre):
            raise ValueError(
                "The model's layers did not run as they did for its reference. If it is compiled, or its layers were "
                "fused, use the plain model."
            )
        return recorded[self._style_key]

    def scores(self, recorded: Mapping[str, Tensor]) -> Tensor:
        """Style, content and logits, [N, 3]. On ordinary images each has a median of 0 and a 90th percentile of 1."""
        style, features = self.style_of(recorded), recorded["features"]
        device = features.device.type
        is_mixed = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        with torch.autocast(device, enabled=False) if is_mixed else contextlib.nullcontext():
            logits = F.linear(features, self.weight.to(features), self.bias.to(features))
            scores = torch.stack([self.style(style), self.content(_unit(features)), _flatness(logits)], 1)
        return (scores - self.middle.to(scores)) / self.spread.to(scores)

    def strangeness(self, recorded: Mapping[str, Tensor]) -> Tensor:
        """One score [N] for each image, which is above `limit` for an unfamiliar one."""
        return _strangeness(self.scores(recorded))

    @property
    def limit(self) -> Tensor:
        return self.edges[0, TAILS.index(UNFAMILIAR)]

    def bins(self, recorded: Mapping[str, Tensor]) -> Tensor:
        """Each image's bins as one-hot rows [N, 2, B + 1], to compare with `counts`."""
        return _bins(_tested(self.scores(recorded)), self.edges)

    def is_familiar(self, strangeness: Tensor) -> Tensor:
        """A mask [N] for scores from `strangeness`. NaN is unfamiliar."""
        return strangeness <= self.limit.to(strangeness)

    def forward(self, recorded: Mapping[str, Tensor]) -> Tensor:
        return self.is_familiar(self.strangeness(recorded))


def _widths(scores: Tensor, groups: Tensor, count: int) -> Tensor:
    """A group that is far wider than most would set the limit for all. Evening out the others only loses power."""
    widths = torch.zeros(count)
    for group in (torch.bincount(groups) >= _FEWEST_FOR_A_WIDTH).nonzero()[:, 0]:
        widths[group] = scores[groups == group].median() - scores.quantile(0.4)
    return widths * (widths > 1)


def _clipped(rows: Tensor, radius: Tensor) -> Tensor:
    return rows * (radius / rows.norm(dim=1, keepdim=True).clamp_min(1e-20)).clamp_max(1)


def _unit(features: Tensor) -> Tensor:
    return features / features.square().sum(1, keepdim=True).clamp_min(1e-20).sqrt()


def _flatness(logits: Tensor) -> Tensor:
    return logits.mean(1) - logits.amax(1)


def _strangeness(scores: Tensor) -> Tensor:
    """One high score is enough, and low ones do not make up for it."""
    return F.softplus(2 * scores).sum(1) / 2


def _tested(scores: Tensor) -> Tensor:
    return torch.stack([_strangeness(scores), scores[:, 2]], 1)


def _bins(tested: Tensor, edges: Tensor) -> Tensor:
    return F.one_hot((~(tested[:, :, None] <= edges)).sum(2), len(TAILS) + 1).float()
