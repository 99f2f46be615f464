import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from fgr_accel.predictions import collect

IMAGES, LABELS = torch.randn(10, 4), torch.arange(10) % 3


@pytest.fixture
def model():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.BatchNorm1d(4), nn.Linear(4, 3)).double()
    model[2].eval()
    return model


@pytest.mark.parametrize(
    "form", [lambda x, y, d: (x, y, d), lambda x, y, d: {"pixel_values": x, "label": y, "domain": d}]
)
def test_runs_in_eval_mode_and_gives_the_model_back(model, form):
    rows = [form(image, label, f"site {label}") for image, label in zip(IMAGES, LABELS, strict=True)]
    predictions = collect(model, DataLoader(rows, 4), classes="abc")
    assert [layer.training for layer in model] == [True, True, False, True]
    assert torch.allclose(predictions.logits, model.eval()(IMAGES.double()))
    assert model[0].num_batches_tracked == 0
    assert predictions[predictions.domains == "site 1"].labels.tolist() == [1, 1, 1]
    assert predictions[8:].classes == ["a", "b", "c"]


@pytest.mark.parametrize(("loader", "message"), [([], "no batch"), ([{"picture": IMAGES}], "tensor of images")])
def test_refusals_give_the_model_back_too(model, loader, message):
    with pytest.raises(ValueError, match=message):
        collect(model, loader)
    assert [layer.training for layer in model] == [True, True, False, True]
