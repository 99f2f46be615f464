"""Tests whether traffic differs from a reference: in its images, or only in its class shares.

Other class shares move the mean features towards some class means. So what is left of the mean's move, once the
directions between the class means are taken out, is compared with what sampling alone would leave.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fgr_accel.calibrators._prior_shift import estimate_shares
from fgr_accel.reference._summary import Summary

ChangeKind = Literal["unchanged", "class_shares", "images"]

_LEVEL = 0.005  # of each of the two tests
_LOWEST_LIMIT = 1.5  # with many features the exact limit nears 1, where errors in the variances would decide
_EM_ROUNDS = 100


@dataclass
class Change:
    """What `find_change` found.

    Attributes:
        kind: Changed images take precedence over moved class shares.
        distance: The squared move that class shares do not explain, as a multiple of what sampling would give.
        limit: The distance past which the images count as changed.
        shares: The class shares [K] by EM. They mean little if the images have changed.
        unusualness: Each image's mean squared distance [N] from the nearest class mean, in standard deviations.
        direction: The move that class shares do not explain, as weights [D] for the features.
    """

    kind: ChangeKind
    distance: float
    limit: float
    shares: Tensor
    unusualness: Tensor
    direction: Tensor

    @property
    def strength(self) -> float:
        """How far to trust that the move is no noise: 0 up to the limit, and nearly 1 far past it."""
        return 1 - self.distance**-2 if self.kind == "images" else 0.0


def find_change(summary: Summary, features: Tensor) -> Change:
    logits = summary.head(features)
    shares = estimate_shares(logits, summary.class_shares, _EM_ROUNDS).to(logits)
    standard, means = ((values - summary.mean) / summary.scale for values in (features, summary.class_means))
    move, distance, limit = _unexplained_move(summary, standard, means, shares)
    kind: ChangeKind = "images" if distance > limit else "unchanged"
    if kind == "unchanged" and _counts_differ(summary.predicted_counts, logits.argmax(1)):
        kind = "class_shares"
    centres = torch.cat([means, torch.zeros(1, len(summary.mean))]) if not summary.has_mean.all() else means
    unusualness = torch.cdist(standard, centres).amin(1).square() / len(summary.mean)
    return Change(kind, distance, limit, shares, unusualness, move / summary.scale)


def is_other_traffic(summary: Summary, traffic: Tensor, change: Change, few: Tensor) -> bool:
    """Whether the features `few` [L, D] are plainly no sample of `traffic`: only one of the two has made a move."""
    own = find_change(summary, few)
    for moved, direction, others in ((traffic, change, few), (few, own, traffic)):
        if direction.kind == "images":
            far, near = ((features - summary.mean) @ direction.direction for features in (moved, others))
            standard_error = (far.var() / len(far) + near.var() / len(near)).sqrt()
            if near.mean() < 0.3 * far.mean() and far.mean() - near.mean() > 6 * standard_error:
                return True
    return False


def _unexplained_move(summary: Summary, standard: Tensor, means: Tensor, shares: Tensor) -> tuple[Tensor, float, float]:
    """The move [D], its distance and the limit. `standard` [N, D] and the class `means` are centred and scaled."""
    from scipy.stats import chi2

    known, (rows, width) = summary.has_mean, standard.shape
    # With very many classes only the strongest directions are taken out, and the estimated shares explain the rest.
    between = torch.linalg.svd(means, full_matrices=False).Vh[: min(max(len(means) - int(known.all()), 0), width // 2)]

    def without_classes(values: Tensor) -> Tensor:
        return values - values @ between.T @ between

    move = without_classes(standard.mean(0) - shares[known] @ means)
    deviations = without_classes(standard - standard.mean(0))
    own_variance = float(deviations.square().sum()) / (rows - 1)
    # Directions of unit variance were taken out of the reference's too. Traffic may vary more, and noise with it.
    reference_variance = float((summary.within / summary.scale**2) @ (1 - between.square().sum(0)))
    reference_weight = (shares[known] ** 2 / summary.class_counts[known]).sum() + shares[~known].sum() / summary.images
    noise = own_variance / rows + reference_variance * float(reference_weight)

    # The squared move is a weighted sum of χ² variables, which Satterthwaite's rule makes one.
    few = deviations[:1000]
    products = (few @ few.T).fill_diagonal_(0)
    squares = float(products.square().sum()) / (len(few) * (len(few) - 1))
    freedom = min(max(own_variance**2 / max(squares, 1e-30), 1), width)
    limit = max(float(chi2.isf(_LEVEL, freedom)) / freedom, _LOWEST_LIMIT)
    return move, float(move.square().sum()) / max(noise, 1e-12), limit


def _counts_differ(before: Tensor, predictions: Tensor) -> bool:
    """A permutation test of Pearson's χ², which stays valid where most classes have few images."""
    now = torch.bincount(predictions, minlength=len(before)).numpy()
    both = now + before.round().long().numpy()
    now, both = now[both > 0], both[both > 0]
    drawn = np.random.default_rng(0).multivariate_hypergeometric(both, len(predictions), size=999)
    expected = both * len(predictions) / both.sum()
    statistics = ((np.vstack([now, drawn]) - expected) ** 2 / expected).sum(1)
    return bool((statistics >= statistics[0]).mean() <= _LEVEL)
