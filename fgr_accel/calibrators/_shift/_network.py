"""From signals to log(T / T₀), where T₀ is the temperature of the clean images.

A gate keeps it at 0 for images that look clean, so that they keep what plain temperature scaling gives them. Behind
the gate is the mean of small networks, which fit shifts like those seen in fitting, and of sums that can only rise
as a signal leaves its clean range, which hold up better on other shifts.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

_NETWORKS, _SUMS, _HIDDEN = 4, 2, 32
_STEPS, _BATCH = 300, 512
Weights = Mapping[str, Tensor]


def apply(weights: Weights, signals: Tensor) -> tuple[Tensor, Tensor]:
    """log(T / T₀) and the unfamiliarity of each sample."""
    members, _ = _members(weights, signals.clamp(weights["low"], weights["high"]))
    mean, deviation = weights["distances"][:2].unbind()
    return members.mean(0).clamp(-1, 4), (_distance(weights, signals) - mean) / deviation


def _distance(weights: Weights, signals: Tensor) -> Tensor:
    """How far the signals are, together, from those of clean images."""
    deviations = (signals - weights["clean_centre"]) / weights["clean_scale"]
    return ((deviations @ weights["whitening"]).square().sum(-1) + 1e-3).log()


def _members(weights: Weights, signals: Tensor) -> tuple[Tensor, Tensor]:
    """Each member's log(T / T₀), and each one's log-odds that the image is a perturbed one."""
    standard = (signals - weights["centre"]) / weights["scale"]

    def network(part: str) -> Tensor:
        hidden = (standard @ weights[f"{part}_inner"] + weights[f"{part}_inner_bias"]).tanh()
        return (hidden @ weights[f"{part}_outer"] + weights[f"{part}_outer_bias"])[..., 0]

    _, deviation, usual, rare = weights["distances"].unbind()
    distance, deviations = _distance(weights, signals), (signals - weights["clean_centre"]) / weights["clean_scale"]
    beyond = torch.cat(
        [(torch.cat([deviations, -deviations], dim=1) - 1).relu().log1p(), (distance - usual).relu()[:, None]], dim=1
    )
    odds = network("gate")
    closed = (2 * (1 - odds.detach())).sigmoid() * (4 * (rare - distance) / deviation).sigmoid()
    return (1 - closed) * torch.cat([network("free"), (5 * weights["rising"]).exp() @ beyond.T]), odds


def fit(signals: Tensor, logits: Tensor, labels: Tensor, seed: int) -> dict[str, Tensor]:
    """`signals` [V, N, S] and `logits` [V, N, K], at T₀, of V copies of each image. Copy 0 is the clean one."""
    generator, (_, rows, width) = torch.Generator().manual_seed(seed), signals.shape
    clean, signals, logits = signals[0], signals.flatten(0, 1), logits.flatten(0, 1).clamp_min(-1e4)
    ranked, edge = signals.sort(0).values, len(signals) // 1000
    weights = {
        "centre": signals.mean(0),
        "scale": signals.std(0) + 1e-4,
        "low": ranked[edge],
        "high": ranked[-1 - edge],
    }
    weights |= {"clean_centre": clean.mean(0), "clean_scale": clean.std(0) + 0.01 * weights["scale"]}
    covariance = ((clean - weights["clean_centre"]) / weights["clean_scale"]).T.cov() + 0.1 * torch.eye(width)
    weights["whitening"] = torch.linalg.cholesky(covariance.inverse())
    distance = _distance(weights, clean)
    weights["distances"] = torch.stack(
        [distance.mean(), distance.std() + 1e-3, *distance.quantile(torch.tensor([0.7, 0.9]))]
    )

    learned = {"rising": -torch.ones(_SUMS, 2 * width + 1)}
    for part, count in (("gate", _NETWORKS + _SUMS), ("free", _NETWORKS)):
        learned[f"{part}_inner"] = torch.randn(count, width, _HIDDEN, generator=generator) / width**0.5
        shapes = {"inner_bias": (1, _HIDDEN), "outer": (_HIDDEN, 1), "outer_bias": (1, 1)}
        learned |= {f"{part}_{name}": torch.zeros(count, *shape) for name, shape in shapes.items()}
    optimizer = torch.optim.Adam([value.requires_grad_() for value in learned.values()], 0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)
    spoiled = torch.arange(2 * _BATCH) >= _BATCH
    for _ in range(_STEPS):
        draws = [torch.randint(*span, (_BATCH,), generator=generator) for span in ((0, rows), (rows, len(signals)))]
        index = torch.cat(draws)
        batch = logits[index]
        # A clean sample's target is its own probabilities at T₀: its label would only add noise to fit.
        target_logits = torch.cat(
            [(batch[:_BATCH].softmax(1) * batch[:_BATCH]).sum(1), logits[draws[1], labels[draws[1] % rows]]]
        )
        members, odds = _members(weights | learned, signals[index])
        inverse = (-members).exp()
        loss = ((batch * inverse[..., None]).logsumexp(2) - target_logits * inverse).mean(1).sum()
        loss = loss + F.binary_cross_entropy_with_logits(odds, spoiled.float().expand_as(odds)) * len(odds)
        decay = sum(value.square().sum() for name, value in learned.items() if name.endswith(("inner", "outer")))
        optimizer.zero_grad()
        (loss + 1e-4 * decay).backward()
        optimizer.step()
        schedule.step()
    return weights | {name: value.detach() for name, value in learned.items()}
