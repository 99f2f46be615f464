"""The time of `check` as a ratio to plain prediction in the same run, and its memory as the traffic grows.

python benchmarks/traffic/cost.py
"""

import resource
import time
import warnings

import timm
import torch

from fgr_accel.deployment import Reference, check
from fgr_accel.predictions import collect


def seconds(function, *arguments):
    began = time.process_time()
    function(*arguments)
    return time.process_time() - began


def batches(count, *shape):
    return (torch.randn(50, *shape) for _ in range(count // 50))


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)  # the models are untrained

    # The features are as wide as a ResNet-50's, so holding 100,000 rows of them would take 780 MiB.
    model = torch.nn.Sequential(torch.nn.Linear(16, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 10))
    reference = Reference().fit(model, [(torch.randn(300, 16), torch.arange(300) % 10)])
    for count in (10_000, 100_000):
        check(model, reference, batches(count, 16))
        print(f"{count:,} images: the process peaks at {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")

    model, images = timm.create_model("resnet18", num_classes=10).eval(), list(batches(500, 3, 112, 112))
    reference = Reference().fit(model, [(images[0], torch.arange(50) % 10)])
    shifted = [batch + 1 for batch in images]
    plain = checked = 0
    for _ in range(2):
        plain += seconds(collect, model, shifted)
        checked += seconds(check, model, reference, shifted)
    print(f"ResNet-18 on 500 changed images of 112 px: {checked / plain:.2f}× the time of plain prediction")
