"""A training's loader, and the order of its rows."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, StackDataset

from fgr_accel._datasets import AugMixViews
from fgr_accel.data import DomainBatchSampler
from fgr_accel.experiments._methods import METHODS
from fgr_accel.experiments._setup import Setup


class Order(torch.utils.data.Sampler[int]):
    """The same on every process: a shuffle, or batch after batch of several domains."""

    def __init__(self, setup: Setup, processes: int) -> None:
        self.rows, self.seed, self.epoch, self.by_domain = len(setup.train), 0, 0, False
        self.batch_size = min(setup.config.batch_size, self.rows // processes)
        self.domains, self.per_batch = setup.train.images.domains, setup.config.domains_per_batch

    def __len__(self) -> int:
        return self.rows

    def __iter__(self) -> Iterator[int]:
        if not self.by_domain:
            return iter(np.random.default_rng([self.seed, self.epoch]).permutation(self.rows).tolist())
        batches = DomainBatchSampler(self.domains, self.batch_size, self.per_batch, seed=self.seed)
        batches.set_epoch(self.epoch)
        return itertools.chain.from_iterable(batches)


def training_loader(setup: Setup, method: str, order: Order) -> DataLoader[Any]:
    """Its batches are ((inputs, labels), domains). Data without domains has one."""
    images: Any = AugMixViews(setup.train) if method == "augmix" else setup.train
    workers = 0 if images.in_memory or setup.features else setup.config.workers
    if setup.features is not None:
        images = setup.features.dataset(images, setup.config.quality if METHODS[method].filters else [])
    domains = np.unique(np.zeros(len(images)) if order.domains is None else order.domains, return_inverse=True)[1]
    rows: Any = StackDataset(images, domains.tolist())
    return DataLoader(rows, order.batch_size, sampler=order, drop_last=True, num_workers=workers)
