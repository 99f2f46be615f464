"""Runs tests/device in a process of its own, because its simulated device cannot be removed again."""

from tests.helpers import ROOT, python


def test_on_the_simulated_device():
    assert " passed" in python("-m", "pytest", "tests/device", "-q", "--tb=short", "-m", "not slow", cwd=ROOT)
