import re

import pytest

from fgr_accel.cli import main
from tests.helpers import ROOT, python

WITHOUT_TORCH = """
import runpy, sys
sys.argv = {arguments!r}
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
except SystemExit as stop:
    print(stop.code, "torch" in sys.modules)
"""
COMMAND, RECIPE = str(ROOT / "fgr_accel" / "cli" / "__main__.py"), str(ROOT / "recipes" / "train_fgr.py")


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ([COMMAND, "--help"], 0),
        ([COMMAND, "--version"], 0),
        ([COMMAND, "calibrate", "--help"], 0),
        ([COMMAND, "check"], 2),
        ([RECIPE, "--help"], 0),
        ([RECIPE, "--epoch", "3"], 2),
    ],
)
def test_help_and_usage_errors_import_no_torch(arguments, status):
    assert python("-c", WITHOUT_TORCH.format(arguments=arguments)).splitlines()[-1] == f"{status} False"


def test_subpackages_are_still_attributes():
    assert python("-c", "import fgr_accel; print(fgr_accel.metrics.ece.__name__)").strip() == "ece"


def test_the_demo_shows_its_points_on_one_screen(tmp_path, capsys):
    assert main(["demo", "--output", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    rows = [[float(cell) for cell in re.findall(r"([\d.]+)% \|", line)] for line in printed.splitlines()]
    plain_clean, plain, _, two_lines, released, _, adapted = filter(None, rows)
    assert len(printed.splitlines()) <= 40
    assert plain[1] - plain[0] > plain_clean[1] - plain_clean[0] + 5  # confidence outruns accuracy
    assert two_lines[2] < plain[2] / 2
    assert printed.count("The images have changed.") == 1
    assert adapted[0] > released[0]
    ordinary, barred = (
        list(map(int, found)) for found in re.findall(r"(\d+) accept, (\d+) review, (\d+) unf", printed)
    )
    assert (ordinary[0] > 300, barred[2] > 300) == (True, True)
    assert (tmp_path / "report.html").is_file()
