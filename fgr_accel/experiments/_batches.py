"""The loaders for training and for scoring, and a model's outputs on a test set."""

import functools
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import prepare_data_loader
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fgr_accel._core.devices import to_device
from fgr_accel._core.inference import Outputs, Recorder, run_model
from fgr_accel.data import DomainBatchSampler, corrupt
from fgr_accel.data._pipeline import normalise
from fgr_accel.experiments._methods import Method
from fgr_accel.experiments._task import Task, TestSet, TrainingSet
from fgr_accel.predictions import Predictions


class _EpochSampler(torch.utils.data.Sampler[tuple[int, int]]):
    """An epoch's order of rows, the same on every process: a shuffle, or batch after batch of several domains.

    Each index comes with the epoch, which persistent workers could not otherwise know.
    """

    def __init__(self, task: Task, seed: int) -> None:
        self.rows, self.seed = len(task.train), seed
        self.epoch, self.by_domain = 0, False
        self.batch_size = min(task.config.batch_size, self.rows // task.accelerator.num_processes)
        self.domains, self.domains_per_batch = task.train.images.domains, task.config.domains_per_batch

    def __len__(self) -> int:
        return self.rows

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self._order(), itertools.repeat(self.epoch))

    def _order(self) -> Iterable[int]:
        if not self.by_domain:
            return np.random.default_rng([self.seed, self.epoch]).permutation(self.rows).tolist()
        batches = DomainBatchSampler(self.domains, self.batch_size, self.domains_per_batch, seed=self.seed)
        batches.set_epoch(self.epoch)
        return itertools.chain.from_iterable(batches)


class _Rows(torch.utils.data.Dataset[tuple[Any, ...]]):
    """Each row's input, label, domain number, and the draw for its shift. Data without domains has one."""

    def __init__(self, task: Task, training_set: TrainingSet, seed_of_rows: int | None) -> None:
        self.source, (self.rows, self.shift), self.seed_of_rows = task.train, training_set, seed_of_rows
        names = task.train.images.domains
        self.domains = np.unique(np.zeros(len(self.rows)) if names is None else names, return_inverse=True)[1]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: tuple[int, int]) -> tuple[Any, ...]:
        index, self.source.epoch = key
        if self.seed_of_rows is not None:
            seed = int(np.random.SeedSequence([self.seed_of_rows, *key]).generate_state(1)[0])
            for reseed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                reseed(seed)
        inputs, label = self.rows[index]
        return inputs, label, int(self.domains[index]), () if self.shift is None else self.shift.draw(*key)


class TrainingBatches:
    """This process's share of an epoch's batches. Making the next one does not wait for the device.

    A batch is the augmented inputs and their labels on the device, and their domains on the CPU, where the penalties
    need them.
    """

    def __init__(self, task: Task, method: Method, seed: int) -> None:
        training_set = task.training_set(method)
        options = task.loader_options(training_set.rows)
        # torch seeds a worker when it starts. One that lasts is seeded for each row instead, and its loader leaves the
        # global generator alone, so that a resumed run is still the same as an unbroken one.
        persistent = task.config.persistent_workers and options["num_workers"] > 0
        if persistent:
            options |= {"persistent_workers": True, "generator": torch.Generator()}
        rows = _Rows(task, training_set, seed if persistent else None)
        self._sampler, self._shift, self._device = _EpochSampler(task, seed), rows.shift, task.accelerator.device
        loader = DataLoader(rows, self._sampler.batch_size, sampler=self._sampler, drop_last=True, **options)
        self._loader = task.accelerator.prepare_data_loader(loader, device_placement=False)

    def __len__(self) -> int:
        return len(self._loader)

    def of_epoch(self, epoch: int, by_domain: bool) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        self._sampler.epoch, self._sampler.by_domain = epoch, by_domain
        for inputs, labels, domains, draws in self._loader:
            inputs = to_device(inputs, self._device)
            if self._shift is not None:
                inputs = self._shift(inputs, to_device(torch.stack(draws, 1), self._device))
            yield inputs, to_device(labels, self._device), domains


def scoring_batches(
    task: Task, test_set: TestSet, order: Sequence[int] | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """A set's inputs on the device, corrupted but not normalised, and its labels. All models meet the same noise.

    Without `order`, the processes share out the batches. With it, every process gets all of those rows, in that order.
    """
    accelerator, config = task.accelerator, task.config
    loader = DataLoader(test_set.rows, config.batch_size, sampler=order, **task.loader_options(test_set.rows))
    first, step = 0, 1
    if order is None:
        # Not `accelerator.prepare`, which would keep every test set alive.
        loader = prepare_data_loader(loader, accelerator.device)
        first, step = accelerator.process_index, accelerator.num_processes
    for index, (inputs, labels) in enumerate(loader):
        inputs = to_device(inputs, accelerator.device)
        if test_set.shift is not None:
            inputs = corrupt(inputs, *test_set.shift, seed=first + index * step, frost=config.frost)
        yield inputs, labels


def run_on(
    task: Task, model: nn.Module, test_set: TestSet, calibrator: Any = None, record: Recorder | None = None
) -> Outputs:
    """The outputs of the model, and of a calibrator that reads it, on a whole set. Every process gets all of them."""
    prepare: Any = task.inputs
    if calibrator is not None:
        model, prepare = task.image_model(model), functools.partial(normalise, preprocessing=task.preprocessing)
    batches = (prepare(inputs) for inputs, _ in scoring_batches(task, test_set))
    return Outputs.joined(run_model(model, batches, calibrator=calibrator, record=record, accelerator=task.accelerator))


def predict(task: Task, model: nn.Module, test_set: TestSet, logits: Tensor | None = None) -> Any:
    """The model's `Predictions`. It is not run if an earlier pass gave its `logits`."""
    images, logits = test_set.rows.images, run_on(task, model, test_set).logits if logits is None else logits
    return Predictions(logits=logits, labels=images.labels, domains=images.domains, classes=task.classes)
