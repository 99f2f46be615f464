"""Runs the checks that need two processes. Both are forked from this one, so nothing is imported again."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import Accelerator

from tests.training import gradients_two_processes, stacks_two_processes

CHECKS = [gradients_two_processes, stacks_two_processes]


def run(rank, expectations, store):
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", ACCELERATE_USE_CPU="1"
    )
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # Accelerate wants them, though the group exists
    torch.distributed.init_process_group(
        "gloo", f"file://{store}", timeout=timedelta(minutes=3), rank=rank, world_size=2
    )
    accelerator = Accelerator()
    assert accelerator.num_processes == 2
    for module, expected in zip(CHECKS, expectations, strict=True):
        module.compare(expected)
    store.with_name(f"agrees-{rank}").touch()
    accelerator.end_training()


def main(folder):
    arguments = [module.in_one_process() for module in CHECKS], Path(folder, "store")
    torch.multiprocessing.start_processes(run, arguments, nprocs=2, start_method="fork")


if __name__ == "__main__":
    main(sys.argv[1])
