"""The cost of a rectified training step, as a ratio to a plain step in the same run.

    python benchmarks/step_overhead.py [--rounds 15] [--batch 32] [--size 224]

Variants take turns on one model, in a rotating order. Time is the median over the rounds of each round's ratio;
on a CPU it is the process time of one thread. Memory is the peak of the bytes that torch has allocated.
Whole steps are noisy, so the time spent inside the plugin's own hooks is given too.
"""

import argparse
import itertools
import statistics
import time

import timm
import torch
from torch.nn import functional as F

from fgr_accel import DCTLowPass, GradientRectifier
from fgr_accel.report._tables import markdown_table
from fgr_accel.training import _rectifier

MEAN, STD = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
VARIANTS = ("plain", "head", "all", "two plain passes")


def now():
    if DEVICE.type == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


INSIDE = []


def timed(owner, name):
    function = getattr(owner, name)

    def wrapper(*args, **kwargs):
        began = time.process_time()
        result = function(*args, **kwargs)
        INSIDE.append(time.process_time() - began)
        return result

    setattr(owner, name, wrapper)


for owner, names in (
    (GradientRectifier, ["_before_forward", "_after_forward", "_watch_logits"]),
    (_rectifier, ["value_and_slope"]),
    (_rectifier.Scope, ["closed_form", "back_propagate"]),
    (_rectifier.Steps, ["join_backward", "_finish"]),
):
    for name in names:
        timed(owner, name)


def peak_bytes(step):
    """The most that `step` allocates on top of what is already held."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - held
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(
        (e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    return max(itertools.accumulate(event.nbytes() for event in events))


def compare(name, rounds, batch, size):
    model = timm.create_model(**timm.models.resolve_model_input_args(name, {"img_size": size})).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    pixels = torch.rand(batch, 3, size, size)
    images = ((pixels - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]).to(DEVICE)
    labels = torch.randint(1000, (batch,), device=DEVICE)

    def measure(variant, seed, meter):
        criterion = F.cross_entropy
        if variant in ("head", "all"):
            criterion = GradientRectifier(model, DCTLowPass(mean=MEAN, std=STD), scope=variant, seed=seed)

        def step():
            for _ in range(2 if variant == "two plain passes" else 1):
                criterion(model(images), labels).backward()
            optimizer.step()
            optimizer.zero_grad()

        result = meter(step)  # includes the checks that only a first batch gets
        if variant in ("head", "all"):
            assert criterion.stats()["steps"] == 1
            criterion.remove()
        return result

    def seconds(step):
        began = now()
        step()
        return now() - began

    for variant in VARIANTS:
        measure(variant, 0, seconds)
    times = {variant: [] for variant in VARIANTS}
    shares = {variant: [] for variant in VARIANTS}
    for turn in range(rounds):
        for variant in VARIANTS[turn % 4 :] + VARIANTS[: turn % 4]:
            INSIDE.clear()
            times[variant].append(measure(variant, turn, seconds))
            shares[variant].append(sum(INSIDE) / times[variant][-1])
    held = 2 * sum(parameter.nbytes for parameter in model.parameters()) + images.nbytes  # weights, momentum, batch
    memory = {variant: held + measure(variant, 0, peak_bytes) for variant in VARIANTS}
    for variant in VARIANTS:
        low, median, high = statistics.quantiles([a / b for a, b in zip(times[variant], times["plain"], strict=True)])
        cost = [f"{median:.2f}× ({low:.2f}–{high:.2f})", f"{memory[variant] / memory['plain']:.3f}×"]
        if variant == "plain":
            cost = [f"{statistics.median(times[variant]):.2f} s", f"{memory[variant] / 2**20:.0f} MiB"]
        yield [name, variant, *cost, f"{statistics.mean(shares[variant]):.1%}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("--rounds", 15), ("--batch", 32), ("--size", 224)):
        parser.add_argument(flag, type=int, default=default)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    rows = [row for name in ("resnet18", "vit_tiny_patch16_224") for row in compare(name, *vars(arguments).values())]
    print(markdown_table(["Model", "Step", "Time (quartiles)", "Peak memory", "In the plugin"], rows, text_columns=2))
