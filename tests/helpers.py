import os
import subprocess
import sys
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
