"""Small numerical steps that fitting a reference and adapting a model share. Each gives the same result every time."""

import torch
from torch import Tensor


def group_means(values: Tensor, groups: Tensor) -> Tensor:
    """The mean [G, D] of the rows of each group that has any, in the groups' order."""
    _, groups, counts = groups.unique(return_inverse=True, return_counts=True)
    return torch.zeros(len(counts), values.shape[1]).index_add_(0, groups, values) / counts[:, None]


def stratified_folds(groups: Tensor, count: int) -> Tensor:
    """Each row's fold [N], from 0 to `count` − 1. Each group is spread evenly. The rows must be in random order."""
    folds = torch.empty_like(groups)
    folds[groups.argsort(stable=True)] = torch.arange(len(groups)) % count
    return folds


def leading_directions(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The largest singular values [R] of `values` [N, D], and their directions [D, R]. The caller's seed is kept."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        _, singular_values, directions = torch.svd_lowrank(values, count)
    return singular_values, directions
