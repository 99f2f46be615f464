"""The cost of a rectified training step, as a ratio to a plain step in the same run.

    python benchmarks/step_overhead.py [--rounds 16] [--batch 32] [--size 224] [--models NAME ...] [--head-only]

Each variant has its own copy of the model, and they take turns in a rotating order. Time is the ratio of the summed
rounds, which should be a multiple of 8; on a CPU it is the process time of one thread. Memory is the peak of the
bytes that torch has allocated. Whole steps are noisy, so the time spent inside the plugin's own hooks is given too.
"""

import argparse
import itertools
import time

import timm
import torch
from torch.nn import functional as F

import fgr_accel.networks  # noqa: F401
from fgr_accel import DCTLowPass, GradientRectifier, RandomPerturbation
from fgr_accel._core.text import markdown_table
from fgr_accel.losses import SoftECE
from fgr_accel.training import _rectifier

MEAN, STD = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
OURS = {"head": {}, "head, wide views": {}, "all, refresh=8": {"scope": "all", "refresh": 8}, "all": {"scope": "all"}}
VARIANTS = ("plain", *OURS, "TorchJD, all")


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
    (GradientRectifier, ["_change_rows", "_mark_logits", "_watch_backward", "_on_backward"]),
    (_rectifier.Steps, ["_finish"]),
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


def make_step(name, variant, images, labels):
    """The step, and the bytes that it holds throughout."""
    model = timm.create_model(**timm.models.resolve_model_input_args(name, {"img_size": images.shape[-1]})).to(DEVICE)
    optimizer, criterion = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9), F.cross_entropy
    if variant in OURS:
        view = RandomPerturbation if "wide" in variant else DCTLowPass
        criterion = GradientRectifier(model, view(mean=MEAN, std=STD), **OURS[variant])
    elif variant.startswith("TorchJD"):
        from torchjd import autojac
        from torchjd.aggregation import DualProj

        projection = DualProj(torch.tensor([1.0, 0.0], device=DEVICE))  # this preference makes it FGR's projection

    def step():
        logits = model(images)
        if variant.startswith("TorchJD"):
            autojac.backward([criterion(logits, labels), SoftECE()(logits, labels)], parallel_chunk_size=1)
            autojac.jac_to_grad(list(model.parameters()), projection)
        else:
            criterion(logits, labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    copies = 2 + ("refresh" in variant)  # weights, momentum and the kept constraint
    return step, copies * sum(parameter.nbytes for parameter in model.parameters()) + images.nbytes


def compare(name, variants, rounds, batch, size):
    pixels = torch.rand(batch, 3, size, size)
    images = ((pixels - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]).to(DEVICE)
    labels = torch.randint(10, (batch,), device=DEVICE)
    steps = {variant: make_step(name, variant, images, labels) for variant in variants}
    memory = {variant: held + peak_bytes(step) for variant, (step, held) in steps.items()}  # warms up as well
    times, inside = dict.fromkeys(variants, 0), dict.fromkeys(variants, 0)
    for turn in range(rounds):
        for variant in variants[turn % len(variants) :] + variants[: turn % len(variants)]:
            INSIDE.clear()
            began = now()
            steps[variant][0]()
            times[variant] += now() - began
            inside[variant] += sum(INSIDE)
    for variant in variants:
        cost = [f"{times[variant] / times['plain']:.2f}×", f"{memory[variant] / memory['plain']:.2f}×"]
        if variant == "plain":
            cost = [f"{times[variant] / rounds:.2f} s", f"{memory[variant] / 2**20:.0f} MiB"]
        own = f"{times[variant] / (times[variant] - inside[variant]):.3f}×" if variant in OURS else ""
        yield [name, variant, *cost, own]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("--rounds", 16), ("--batch", 32), ("--size", 224)):
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--models", nargs="+", default=["resnet18", "vit_tiny_patch16_224"])
    parser.add_argument("--head-only", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    variants = VARIANTS[:3] if arguments.head_only else VARIANTS
    sizes = arguments.rounds, arguments.batch, arguments.size
    rows = [row for name in arguments.models for row in compare(name, variants, *sizes)]
    print(markdown_table(["Model", "Step", "Time", "Peak memory", "Time by the plugin's own share"], rows, 2))
