"""What a card says: its metadata, and results from rows that fitted nothing."""

import json
import warnings

import pytest
import torch
from huggingface_hub import ModelCard

from fgr_accel import metrics, save_calibrated
from fgr_accel.calibrators import TemperatureScaling
from fgr_accel.predictions import Predictions
from tests.helpers import synthetic
from tests.hub.models import fitted, make

LOGITS, LABELS = synthetic(900, 3)


def results(folder, calibrator, **fields):
    torch.manual_seed(0)
    save_calibrated(make("timm")[0], calibrator, folder, evaluation=Predictions(**fields))
    evaluation = json.loads((folder / "calibration.json").read_text())["evaluation"]
    return evaluation and evaluation["groups"]["all"]


def test_metadata_is_written_and_outlasts_the_next_save(tmp_path):
    model, metadata = make("timm")[0], {"license": "mit", "base_model": "timm/resnet10t.c3_in1k", "datasets": ["a/b"]}
    save_calibrated(model, fitted(), tmp_path, metadata=metadata)
    save_calibrated(model, fitted(), tmp_path, metadata={"license": "apache-2.0"})
    with pytest.raises(ValueError, match="only strings"):
        save_calibrated(model, fitted(), tmp_path, metadata={"license": tmp_path})
    written = ModelCard.load(tmp_path / "README.md").data.to_dict()
    assert {key: written[key] for key in metadata} == metadata | {"license": "apache-2.0"}


def test_rows_that_fitted_the_calibrator_are_left_out_of_the_results(tmp_path):
    calibrator, order = TemperatureScaling().fit(LOGITS[:600], LABELS[:600]), torch.randperm(900)
    with pytest.warns(UserWarning, match="600 of the 600 samples.*no results"):
        assert results(tmp_path, calibrator, logits=LOGITS[:600].float(), labels=LABELS[:600]) is None
    with pytest.warns(UserWarning, match="600 of the 900 samples.*leaves them out"):
        shown = results(tmp_path, calibrator, logits=LOGITS[order], labels=LABELS[order])
    assert shown["rows"] == 300
    assert shown["before"]["nll"] == pytest.approx(metrics.nll(LOGITS[600:], LABELS[600:], from_logits=True))


@pytest.mark.parametrize("decimals", [0, 1, 6])
def test_rows_that_are_equal_by_chance_are_kept(decimals, tmp_path):
    logits = LOGITS.round(decimals=decimals)
    with warnings.catch_warnings(action="error", category=UserWarning):
        calibrator = TemperatureScaling().fit(logits[:600], LABELS[:600])
        assert results(tmp_path, calibrator, logits=logits[600:], labels=LABELS[600:])["rows"] == 300
