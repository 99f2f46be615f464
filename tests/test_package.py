import importlib
import re

import pytest

from tests.helpers import ROOT, python


def test_import_loads_no_heavy_library():
    imports = "import sys, fgr_accel, fgr_accel.metrics, fgr_accel.calibrators, fgr_accel.cli; print(*sys.modules)"
    heavy = {"timm", "transformers", "datasets", "evaluate", "matplotlib", "accelerate", "scipy", "torch._dynamo"}
    assert not heavy & set(python("-c", imports).split())


@pytest.mark.parametrize(
    "name", ["", ".training", ".losses", ".metrics", ".calibrators", ".data", ".hub", ".predictions", ".report"]
)
def test_every_public_name_is_documented(name):
    module = importlib.import_module(f"fgr_accel{name}")
    manual = " ".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    for public in module.__all__:
        assert getattr(module, public).__doc__
        assert re.search(rf"\b{public}\b", manual), public
