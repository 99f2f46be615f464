"""MNIST, and the coloured environments that are made from it."""

import torch
from torch import Tensor

from fgr_accel.data._benchmarks._common import Benchmark

MNIST = Benchmark(
    name="mnist", folder="mnist", source="https://huggingface.co/datasets/ylecun/mnist", hub="ylecun/mnist"
)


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
