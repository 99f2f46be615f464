import gc

import pytest
import torch
from accelerate.state import AcceleratorState, GradientState

from tests.helpers import SHARED

collect_ignore = ["device"]  # test_device.py runs these

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(scope="session", autouse=True)
def _last_words_stay_in_the_captured_log():
    gc.freeze()  # Accelerate collects garbage before every training, which is slow with the libraries' objects in view
    yield
    gc.collect()  # rectifiers that a test left unused say so when they are collected


@pytest.fixture
def unrendered(monkeypatch):
    """For tests of a report's text. Its plots are still drawn, but not laid out as SVG, which is slow."""
    monkeypatch.setattr("fgr_accel.report._page._embed", lambda figure: "data:,")


@pytest.fixture
def undrawn(monkeypatch):
    """For tests that save checkpoints, and do not look at the diagram of the card."""
    monkeypatch.setattr("fgr_accel.hub._card_metrics.Evaluation.diagram", lambda evaluation: b"a diagram")


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("the real data in ../shared/data is absent")
    return SHARED
