"""The table of mixes in docs/training.md. `make test` runs every pair of settings, and `make test-slow` the rest."""

import copy
import itertools

import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32

from fgr_accel import GradientRectifier
from tests.training import mixes, reference as ref

SETTINGS = [list(mixes.HOSTS), list(mixes.DTYPES), [None, "aot_eager"], ["head", "all"], [True, False]]
# Accelerate and the Trainer make a loss scaler only on a GPU, so tests/test_gpu.py has those.
ALL = [
    mix
    for mix in itertools.starmap(mixes.Mix, itertools.product(*SETTINGS))
    if mix.precision != "fp16" or mix.host in ("plain", "timm")
]
# The usual set-ups on a GPU come first, whatever else covers their pairs.
USUAL = [
    mixes.Mix("trainer", "bf16", "aot_eager", "head", True),
    mixes.Mix("accelerate", "bf16", "aot_eager", "head", True),
    mixes.Mix("trainer", "bf16", None, "all", True),
    mixes.Mix("timm", "no", "aot_eager", "all", False),
]


def pairs(mix):
    return set(itertools.combinations(enumerate(mix), 2))


def covering_every_pair():
    chosen = list(USUAL)
    missing = set().union(*map(pairs, ALL)).difference(*map(pairs, chosen))
    while missing:
        chosen.append(max(ALL, key=lambda mix: len(pairs(mix) & missing)))
        missing -= pairs(chosen[-1])
    return chosen


QUICK = covering_every_pair()


@pytest.mark.parametrize(
    "mix", [mix if mix in QUICK else pytest.param(mix, marks=pytest.mark.slow) for mix in ALL], ids=str
)
def test_equals_two_backward_passes(mix, monkeypatch):
    mixes.check(mix, monkeypatch)


def test_a_linear_head_is_recognised_behind_inductors_cast(monkeypatch):
    """Inductor's partitioner and runtime, with ATen's kernels. The slow test below also compiles C++ kernels."""
    monkeypatch.delattr("fgr_accel.training._graph.gradients_from")
    torch.compiler.reset()
    model = torch.nn.Sequential(torch.nn.Linear(6, 8, bias=False), torch.nn.Linear(8, 5, bias=False))
    inputs, twin = torch.randn(16, 6), copy.deepcopy(model)
    target = ref.conflicting_targets(model(inputs).detach())
    criterion = GradientRectifier(model)
    model.forward = convert_outputs_to_fp32(torch.autocast("cpu", torch.bfloat16)(model.forward))  # as in Accelerate
    compiled = torch.compile(model, options={"fallback_by_default": True, "cpp.vec_isa_ok": False})
    criterion(compiled(inputs), target).backward()
    criterion.remove()
    expected, conflict = ref.naive_gradient(twin, {"1.weight"}, [(inputs, target, torch.ones(16).bool())])
    assert conflict
    assert ref.relative_error(model[1].weight.grad.flatten(), expected[-40:]) < 0.05


@pytest.mark.slow
def test_with_inductor(monkeypatch):
    mixes.check(mixes.Mix("accelerate", "bf16", "inductor", "head", True), monkeypatch)
