"""Batches that are filled from several domains."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


class DomainBatchSampler(torch.utils.data.Sampler[list[int]]):
    """A `batch_sampler` whose batches have equal shares of several domains, as the penalties over domains need.

    Every domain is drawn equally often, so the rows of a small one repeat within an epoch. An epoch has as many
    batches as plain batching would give. Each pass draws anew, and all processes draw the same batches, for
    Accelerate to share out.

    Call `set_epoch` when resuming.

    Args:
        domains: Each row's domain, as numbers or names, of shape [N].
        batch_size: The number of rows in a batch.
        domains_per_batch: By default all of them, but no more than leaves 8 rows for each, and at least two.
        seed: The seed of the draws. Give every process the same.

    Examples:
        >>> domains = ["photo"] * 6 + ["sketch"] * 2
        >>> [sorted(domains[row] for row in batch) for batch in DomainBatchSampler(domains, batch_size=4)]
        [['photo', 'photo', 'sketch', 'sketch'], ['photo', 'photo', 'sketch', 'sketch']]
    """

    drop_last = True

    def __init__(self, domains: Any, batch_size: int, domains_per_batch: int | None = None, *, seed: int = 0) -> None:
        values = np.asarray(domains)
        if values.ndim != 1 or not 1 <= batch_size <= len(values):
            raise ValueError(
                f"Give one domain for each row, and at least batch_size ({batch_size}) rows; got {list(values.shape)}."
            )
        _, index, counts = np.unique(values, return_inverse=True, return_counts=True)
        self._rows = np.split(np.argsort(index, kind="stable"), counts.cumsum()[:-1])
        most = min(len(counts), batch_size)
        self.domains_per_batch = min(most, max(batch_size // 8, 2)) if domains_per_batch is None else domains_per_batch
        if not 1 <= self.domains_per_batch <= most:
            raise ValueError(
                f"domains_per_batch must be from 1 to {most}: there are {len(counts)} domains, and {batch_size} rows "
                f"a batch. Got {domains_per_batch!r}."
            )
        self.batch_size, self.seed, self.epoch = batch_size, seed, 0

    def set_epoch(self, epoch: int) -> None:
        """Choose which epoch's batches the next pass draws, as on resuming.

        Args:
            epoch: The epoch's number, from 0.
        """
        self.epoch = epoch

    def __len__(self) -> int:
        return sum(map(len, self._rows)) // self.batch_size

    def __iter__(self) -> Iterator[list[int]]:
        random = np.random.default_rng([self.seed, self.epoch])
        self.epoch += 1
        shares = [len(part) for part in np.array_split(range(self.batch_size), self.domains_per_batch)]
        waiting = [rows[:0] for rows in self._rows]
        for _ in range(len(self)):
            batch = []
            for domain, share in zip(random.permutation(len(waiting)), shares, strict=False):
                while len(waiting[domain]) < share:
                    waiting[domain] = np.concatenate([waiting[domain], random.permutation(self._rows[domain])])
                batch += waiting[domain][:share].tolist()
                waiting[domain] = waiting[domain][share:]
            yield batch
