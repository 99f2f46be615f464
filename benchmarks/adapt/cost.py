"""The time that `adapt` takes over plain prediction of the same images, and how its memory grows.

python benchmarks/adapt/cost.py DATA CACHE OUT.json
"""

import json
import resource
import sys
import time
import warnings
from pathlib import Path

import torch
from run import calibrated, opened
from scenarios import ADAPTED, LABELS
from torch import nn

from fgr_accel.deployment import Reference, adapt

TRAFFIC = {"ResNet-56, 32 px": ("resnet56", "fog/5"), "ResNet-18, 112 px": ("pacs", "domain/cartoon")}


def seconds(function, *args, **kwargs) -> float:
    began = time.process_time()
    function(*args, **kwargs)
    return time.process_time() - began


def times(name: str, shift: str, data: Path, cache: Path) -> dict[str, float]:
    """The labelled images are among the 300, and plain prediction runs before and after."""
    scene, model = opened(name, data, cache), calibrated(name, data, cache, 0)
    batches = scene.batches(scene.shifts[shift]().take(slice(ADAPTED)), LABELS)

    def predict() -> list:
        return [model(images) for images, _ in batches]

    adapt(model, model.reference, batches[:1])  # the first call imports SciPy
    plain = seconds(predict)
    found = {"no labels": seconds(adapt, model, model.reference, batches)}
    found["labels"] = seconds(adapt, model, model.reference, batches, labelled=batches[:1])
    plain = (plain + seconds(predict)) / 2
    return {mode: round(value / plain, 2) for mode, value in found.items()} | {"plain seconds": round(plain, 2)}


def memory() -> dict[int, int]:
    """The process's peak in MiB, after adapting a tiny network with labels to ever more images of 12 KiB each."""
    network = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(128, 2)).eval()
    old = torch.randn(300, 3, 32, 32)
    labels = network(old).argmax(1)
    reference, peaks = Reference().fit(network, [(old, labels)]), {}
    for count in (10_000, 50_000):
        traffic = (torch.randn(250, 3, 32, 32) + 1 for _ in range(count // 250))
        adapt(network, reference, traffic, labelled=[(old[:LABELS] + 1, labels[:LABELS])])
        peaks[count] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    return peaks


if __name__ == "__main__":
    data, cache, out = map(Path, sys.argv[1:])
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with torch.no_grad():
        results = {"memory": memory(), "times": {title: times(*one, data, cache) for title, one in TRAFFIC.items()}}
    out.write_text(json.dumps(results, indent=1) + "\n")
