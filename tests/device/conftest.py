"""These tests need a process of their own. tests/test_device.py starts it; by hand, run `pytest tests/device`."""

import contextlib

import pytest

from tests.device import simulated

simulated.register()


@pytest.fixture(params=["without float64", "with float64"])
def each_kind_of_device(request):
    """Runs a test on a device like Apple's MPS, and on one like CUDA."""
    with simulated.with_float64() if request.param == "with float64" else contextlib.nullcontext():
        yield
