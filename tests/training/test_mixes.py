"""The table of mixes in docs/training.md. `make test` runs every pair of settings, and `make test-slow` the rest."""

import itertools

import pytest

from tests.training import mixes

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
    mixes.Mix("trainer", "no", "aot_eager", "all", False),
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


def test_with_inductor(monkeypatch):
    mixes.check(mixes.Mix("accelerate", "bf16", "inductor", "head", True), monkeypatch)
