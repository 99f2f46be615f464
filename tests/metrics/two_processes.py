"""In two processes: the accumulator, `collect` and the evaluate modules against one process's metrics."""

import itertools

import evaluate
import torch
from torch.utils.data import DataLoader

from fgr_accel import metrics
from fgr_accel.predictions import Predictions, collect
from tests.helpers import synthetic


def check(accelerator, folder):
    modes = [{}, {"split_batches": True}, {"dispatch_batches": True}, {"even_batches": False}]
    for rows, mode, keep in itertools.product((3, 11, 13, 16), modes, (False, True)):
        accelerator.dataloader_config = type(accelerator.dataloader_config)(**mode)
        logits, labels = synthetic(rows)
        expected = metrics.measure(Predictions(logits=logits, labels=labels))
        accumulator = metrics.Accumulator(from_logits=True, keep_scores=keep, accelerator=accelerator)
        for batch in accelerator.prepare(DataLoader(list(zip(logits, labels, strict=True)), 4)):
            if batch is not None:
                accumulator.update(*batch)
        for name, value in accumulator.compute().items():
            assert abs(value - expected[name]) < 1e-8 or value != value, (rows, mode, name)

    accelerator.dataloader_config = type(accelerator.dataloader_config)()
    logits, labels = synthetic(11)
    names = [f"site {row}" for row in range(11)]
    loader = accelerator.prepare(DataLoader(list(zip(logits, labels, names, strict=True)), 4))
    collected = collect(torch.nn.Identity(), loader, accelerator=accelerator)
    assert torch.equal(collected.logits, logits)
    assert collected.domains.tolist() == names

    rank = accelerator.process_index
    for name in ("ece", "ace", "tpcr"):
        other = logits.flip(0) if name == "tpcr" else labels
        with accelerator.main_process_first():
            module = evaluate.load(metrics.module_path(name), num_process=2, process_id=rank, cache_dir=folder)
        result = module.compute(predictions=logits[rank::2], references=other[rank::2], from_logits=True)
        expected = getattr(metrics, name)(logits, other, from_logits=True)
        assert result is None if rank else abs(result[name] - expected) < 1e-9
