"""Runs the checks that need two processes. Both are forked from this one, so the libraries are imported once."""

import os
import sys

import torch
from accelerate import Accelerator

from tests.training import gradients_two_processes, stacks_two_processes

CHECKS = [gradients_two_processes, stacks_two_processes]


def run(rank, expectations, store):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # Accelerate wants them, though the group exists
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    accelerator = Accelerator()
    assert accelerator.num_processes == 2
    for module, expected in zip(CHECKS, expectations, strict=True):
        module.compare(expected)
    print("all agree", flush=True)
    accelerator.end_training()


if __name__ == "__main__":
    arguments = [module.in_one_process() for module in CHECKS], sys.argv[1]
    torch.multiprocessing.start_processes(run, arguments, nprocs=2, start_method="fork")
