"""Counts of dispatched operations are exact, so unlike times they can be tested."""

import functools
import runpy

import pytest
from torch.nn import functional as F

from tests.helpers import ROOT

BENCHMARK = runpy.run_path(str(ROOT / "benchmarks" / "kernel_count.py"))


@functools.cache
def plain_count():
    return BENCHMARK["count"]("test_resnet", lambda _: F.cross_entropy, 1)


@pytest.mark.parametrize(
    ("case", "most"),
    [
        ("Head scope with `DCTLowPass`", 100),
        ("Head scope with `RandomPerturbation`", 150),
        ('`scope="all"`, a step that reuses the gradient', 130),
    ],
)
def test_a_step_adds_few_operations(case, most):
    make, _ = BENCHMARK["CASES"][case]
    plain = plain_count()
    assert 0 < BENCHMARK["count"]("test_resnet", make, 2) - plain <= most
