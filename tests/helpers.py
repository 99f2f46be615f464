import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared" / "data"
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "ACCELERATE_USE_CPU": "1"}


def launcher(processes):
    flags = ["-m", "torch.distributed.run", "--nproc-per-node", str(processes), "--local-addr", "127.0.0.1"]
    return [*flags, "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"] if processes > 1 else []


def python(*arguments, processes=1, **options):
    """Run Python, under torchrun for several processes, and return its output."""
    command = [sys.executable, *launcher(processes), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400, **{"env": ENVIRONMENT, **options})
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done.stdout


def in_two_processes(check, folder):
    """Run `check(accelerator, folder)` in two processes on the CPU. They are forks, so nothing is imported again."""
    method = "spawn" if torch.accelerator.is_available() else "fork"  # autograd's threads for a GPU rule out a fork
    torch.multiprocessing.start_processes(_one_of_two, (check, folder), nprocs=2, start_method=method)
    assert len(list(folder.glob("finished-*"))) == 2


def _one_of_two(rank, check, folder):
    from accelerate import Accelerator

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(ACCELERATE_USE_CPU="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # Accelerate wants an address
    store = f"file://{folder / 'store'}"
    torch.distributed.init_process_group("gloo", store, timeout=timedelta(minutes=3), rank=rank, world_size=2)
    accelerator = Accelerator()
    assert accelerator.num_processes == 2
    check(accelerator, folder)
    (folder / f"finished-{rank}").touch()
    accelerator.end_training()


def synthetic(rows=600, classes=5, seed=0, temperature=2.0):
    """float64 logits that are calibrated once divided by `temperature`, and their labels."""
    generator = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(rows, classes, generator=generator, dtype=torch.float64)
    return logits * temperature, torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]


def risks(rows=2000, labels=4, seed=0):
    """Logits [N, K] whose risks are too high and too extreme, as after a weighted loss, and their 0/1 labels."""
    generator = torch.Generator().manual_seed(seed)
    true = 1.5 * torch.randn(rows, labels, generator=generator, dtype=torch.float64) - torch.linspace(1, 4, labels)
    present = torch.bernoulli(true.sigmoid(), generator=generator).long()
    return 1.5 * true + torch.linspace(1, 4, labels), present
