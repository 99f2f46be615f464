"""Time and peak memory of streaming score maps of 19 × 512 × 1,024, beside torchmetrics. Each run has its own process.

python benchmarks/risks/score_maps.py
"""

import multiprocessing
import resource
import time

import torch

from fgr_accel._core.text import markdown_table
from fgr_accel.metrics import Accumulator


def stream(library, count):
    """The seconds, the peak memory in MiB, and the ECE. One map is used again and again; a tenth of it is ignored."""
    from torchmetrics.classification import MulticlassCalibrationError

    torch.manual_seed(0)
    labels = torch.randint(19, (1, 512, 1024))
    logits = 2 * torch.randn(1, 19, 512, 1024)
    logits.scatter_add_(1, labels[:, None], torch.full((1, 1, 512, 1024), 7.0))
    labels[:, :51] = 255
    metric = Accumulator(from_logits=True, ignore_index=255)
    if library == "torchmetrics":
        metric = MulticlassCalibrationError(19, ignore_index=255)
    start = time.perf_counter()
    for _ in range(count):
        metric.update(logits, labels)
    result = metric.compute()
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return seconds, peak, result["ece"] if library == "fgr-accel" else float(result)


if __name__ == "__main__":
    lines = []
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for case in [(library, count) for library in ("fgr-accel", "torchmetrics") for count in (50, 500)]:
            seconds, peak, error = pool.apply(stream, case)
            lines.append([*map(str, case), f"{seconds:.1f}", f"{peak:,.0f}", f"{error:.4%}"])
    print(markdown_table(["Library", "Maps", "Seconds", "Peak MiB", "ECE"], lines))
