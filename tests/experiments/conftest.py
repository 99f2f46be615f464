import pytest
from matplotlib.figure import Figure
from PIL import Image

from tests.experiments.common import write_photos


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("data") / "photos")


@pytest.fixture
def in_full():
    """A test that asks for this gets real plots and bootstrap intervals."""


@pytest.fixture(autouse=True)
def _without_plots_and_intervals(request, monkeypatch):
    """They take most of the time of a tiny run."""
    if "in_full" not in request.fixturenames:
        monkeypatch.setattr(Figure, "savefig", lambda _, file, **__: Image.new("L", (1, 1)).save(file, "png"))
        monkeypatch.setattr("fgr_accel.experiments._scoring._intervals", lambda _: {})
