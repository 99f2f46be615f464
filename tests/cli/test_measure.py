import json

import pytest

from fgr_accel import metrics
from fgr_accel.cli import main
from fgr_accel.predictions import Predictions
from tests.helpers import synthetic

LOGITS, LABELS = synthetic()


@pytest.fixture
def files(tmp_path):
    for name, scale in (("a", 1), ("b", 0.5)):
        domains = ["x|\x1b[2J", "y"] * 300
        Predictions(logits=LOGITS * scale, labels=LABELS, domains=domains).save(tmp_path / name / "p.safetensors")
    return [str(tmp_path / name / "p.safetensors") for name in "ab"]


def test_json(files, capsys):
    assert main(["measure", files[1], "--against", files[0], "--json", "--bins", "10"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert metrics.measure(Predictions.load(files[1]), 10).items() <= result.items()
    assert (result["format_version"], result["domains"]["y"]["rows"], result["against"]["tpcr"]) == (1, 300, 0)
    assert result["intervals"]["ece"][0] == 0
    assert result["against"]["differences"]["ece"]["high"] < 0


def test_table(files, capsys):
    for file, finding in zip(files, ("is too high", "too few samples to tell"), strict=True):
        assert main(["measure", file]) == 0
        printed = capsys.readouterr().out
        assert finding in printed
        assert r"x\|\x1b[2J" in printed


def test_json_is_strict_about_what_is_not_a_number(tmp_path, capsys):
    (tmp_path / "p.csv").write_text("prob,label\n1,0\n")
    assert main(["measure", str(tmp_path / "p.csv"), "--against", str(tmp_path / "p.csv"), "--json"]) == 0
    result = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert (result["nll"], result["error_auroc"], result["ece"]) == (None, None, 1)


def test_report_tells_files_of_one_name_apart_and_replaces_no_input(files, tmp_path):
    assert main(["report", *files, "--out", str(tmp_path / "r.html")]) == 0
    assert "b/p.safetensors" in (tmp_path / "r.html").read_text()
    assert main(["report", *files, "--out", files[0]]) == 1
    assert len(Predictions.load(files[0])) == 600
