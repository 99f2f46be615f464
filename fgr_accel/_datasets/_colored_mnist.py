"""Wald et al.'s toy environments. In each, one feature flips the label with probability α and another with β."""

import itertools
from fractions import Fraction
from math import lcm

import torch
from torch import Tensor


def two_bit(alpha: float, beta: float) -> tuple[Tensor, Tensor]:
    """The smallest set of rows that has the environment's exact frequencies: bits [N, 2], and labels [N]."""
    first, second = (Fraction(rate).limit_denominator(1000) for rate in (alpha, beta))
    cases = list(itertools.product((0, 1), repeat=3))
    shares = [(first if a else 1 - first) * (second if b else 1 - second) for _, a, b in cases]
    total = lcm(*(share.denominator for share in shares))
    rows = torch.tensor(cases).repeat_interleave(torch.tensor([int(share * total) for share in shares]), dim=0)
    return rows[:, 1:] ^ rows[:, :1], rows[:, 0]


def colour(
    images: Tensor, digits: Tensor, alpha: float, beta: float, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Colored MNIST (arXiv 1907.02893) from uint8 `images` [N, 28, 28]: inputs [N, 392], and labels [N].

    The label says whether the digit is below 5, flipped with probability α. The colour is that label, flipped with
    probability β, and says which of two channels holds the halved image.
    """
    labels = (digits < 5) ^ (torch.rand(len(digits), generator=generator) < alpha)
    second = labels ^ (torch.rand(len(digits), generator=generator) < beta)
    pixels = images[:, ::2, ::2].flatten(1) / 255
    return torch.cat([pixels * ~second[:, None], pixels * second[:, None]], dim=1), labels.long()
