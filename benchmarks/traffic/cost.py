"""The time of `decide` and `check` over that of plain prediction, and the memory of `check` as the traffic grows.

python benchmarks/traffic/cost.py [MODEL ...]
"""

import resource
import sys
import time
import warnings

import timm
import torch

from fgr_accel import Calibrated
from fgr_accel.calibrators import TemperatureScaling
from fgr_accel.deployment import Reference, check

IMAGES, BATCH = 300, 10


def seconds(function, *arguments):
    began = time.process_time()
    function(*arguments)
    return time.process_time() - began


def noise(count, size, *shape):
    return (torch.randn(size, *shape) for _ in range(count // size))


@torch.no_grad()
def ratios(name):
    """Every third batch of `check` is first given to the plain model and to `decide`, under the same load."""
    network, labels = timm.create_model(name, num_classes=10).eval(), torch.arange(30) % 10
    model = Calibrated(network, TemperatureScaling().fit(torch.randn(30, 10), labels))
    model.reference = Reference().fit(model, [(torch.randn(30, 3, 224, 224), labels)])
    spent = {"plain": 0.0, "decide": 0.0, "loader": 0.0}

    def batches():
        for index in range(IMAGES // BATCH):
            began, batch = time.process_time(), torch.randn(BATCH, 3, 224, 224)
            if index % 3 == 0:
                spent["plain"] += 3 * seconds(network, batch)
                spent["decide"] += 3 * seconds(model.decide, batch)
            spent["loader"] += time.process_time() - began
            yield batch

    checked = seconds(check, model, model.reference, batches()) - spent["loader"]
    return spent["decide"] / spent["plain"], checked / spent["plain"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)  # the models are untrained

    # The features are as wide as a ResNet-50's, so holding 100,000 rows of them would take 780 MiB.
    wide = torch.nn.Sequential(torch.nn.Linear(16, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 10))
    reference = Reference().fit(wide, [(torch.randn(300, 16), torch.arange(300) % 10)])
    for count in (10_000, 100_000):
        check(wide, reference, noise(count, 100, 16))
        print(f"{count:,} images: the process peaks at {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")
    for name in sys.argv[1:] or ("resnet18", "vit_tiny_patch16_224"):
        print("{}: decide takes {:.2f}× and check {:.2f}× the time of plain prediction".format(name, *ratios(name)))
