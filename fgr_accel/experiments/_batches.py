"""The loaders for training and for scoring."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import prepare_data_loader
from torch import Tensor
from torch.utils.data import DataLoader, StackDataset

from fgr_accel.data import DomainBatchSampler, corrupt
from fgr_accel.experiments._method_info import Method
from fgr_accel.experiments._task import Task, TestSet


class EpochSampler(torch.utils.data.Sampler[int]):
    """An epoch's order of rows, the same on every process: a shuffle, or batch after batch of several domains."""

    def __init__(self, task: Task, seed: int) -> None:
        self.rows, self.seed = len(task.train), seed
        self.epoch, self.by_domain = 0, False
        self.batch_size = min(task.config.batch_size, self.rows // task.accelerator.num_processes)
        self.domains, self.domains_per_batch = task.train.images.domains, task.config.domains_per_batch

    def __len__(self) -> int:
        return self.rows

    def __iter__(self) -> Iterator[int]:
        if not self.by_domain:
            return iter(np.random.default_rng([self.seed, self.epoch]).permutation(self.rows).tolist())
        batches = DomainBatchSampler(self.domains, self.batch_size, self.domains_per_batch, seed=self.seed)
        batches.set_epoch(self.epoch)
        return itertools.chain.from_iterable(batches)


def training_loader(task: Task, method: Method, sampler: EpochSampler) -> DataLoader[Any]:
    """Its batches are ((inputs, labels), domains). Data without domains has one."""
    rows = task.training_set(method)
    names = np.zeros(len(rows)) if sampler.domains is None else sampler.domains
    with_domains: Any = StackDataset(rows, np.unique(names, return_inverse=True)[1].tolist())
    workers = task.workers_for(rows)
    return DataLoader(with_domains, sampler.batch_size, sampler=sampler, drop_last=True, num_workers=workers)


def scoring_batches(
    task: Task, test_set: TestSet, order: Sequence[int] | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches of a set's inputs and labels on the device, corrupted but not normalised. All models meet the same noise.

    Without `order`, the processes share out the batches. With it, every process gets all of those rows, in that order.
    """
    accelerator, config = task.accelerator, task.config
    loader = DataLoader(test_set.rows, config.batch_size, sampler=order, num_workers=task.workers_for(test_set.rows))
    first, step = 0, 1
    if order is None:
        # Not `accelerator.prepare`, which would keep every test set alive.
        loader = prepare_data_loader(loader, accelerator.device, put_on_device=True)
        first, step = accelerator.process_index, accelerator.num_processes
    for index, (inputs, labels) in enumerate(loader):
        inputs = inputs.to(accelerator.device)
        if test_set.shift is not None:
            inputs = corrupt(inputs, *test_set.shift, seed=first + index * step, frost=config.frost)
        yield inputs, labels
