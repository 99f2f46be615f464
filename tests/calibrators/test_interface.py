"""What holds for every calibrator."""

import copy
import json
import math
import shutil
import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from fgr_accel import metrics
from fgr_accel._core.files import read_tensors
from fgr_accel.calibrators import (
    Dirichlet,
    TemperatureScaling,
    create_calibrator,
    cross_validate,
    list_calibrators,
    load_calibrator,
)
from fgr_accel.predictions import Predictions
from tests.helpers import ROOT, synthetic

LOGITS, LABELS = synthetic(1500, 4, temperature=3)
DOMAINS = np.arange(1500) % 3
NEW, NEW_LABELS = synthetic(3000, 4, seed=1, temperature=3)
EVERY = [name for name in list_calibrators(needs_images=False) if name not in ("none", "platt")]
EVERY += ["cord_vector"]  # Platt scaling takes two classes, and has tests of its own
every = pytest.mark.parametrize("name", EVERY)


def fitted(name, logits=LOGITS, labels=LABELS, **options):
    return create_calibrator(name).fit(logits, labels, domains=DOMAINS[: len(labels)], **options)


@every
def test_calibrates_and_survives_saving_and_casting(name, tmp_path):
    with torch.inference_mode(), torch.autocast("cpu"), warnings.catch_warnings(action="error"):
        calibrator = fitted(name)
    probs = calibrator.predict_proba(NEW)
    assert metrics.ece(probs, NEW_LABELS) < 0.3 * metrics.ece(NEW, NEW_LABELS, from_logits=True)
    assert torch.allclose(probs.sum(1), torch.ones(3000).double())
    assert torch.allclose(calibrator(NEW).exp(), probs)
    assert not calibrator.preserves_prediction or metrics.tpcr(NEW, probs, from_logits=True) == 0
    calibrator.save(tmp_path / "calibrator.safetensors")
    loaded = load_calibrator(tmp_path)
    assert torch.equal(loaded.half()(NEW), calibrator(NEW))
    assert (calibrator(NEW.float()).dtype, calibrator(NEW.bfloat16()).dtype) == (torch.float32, torch.float32)
    assert copy.deepcopy(loaded).to("meta")(NEW.to("meta")).device.type == "meta"
    inputs = NEW[:50].clone().requires_grad_()
    loaded(inputs)[:, 0].sum().backward()
    assert inputs.grad.isfinite().all()


@every
def test_precision_form_and_ignored_rows_do_not_change_the_fit(name):
    half = LOGITS.half()
    expected = fitted(name, half.double()).predict_proba(NEW)
    assert torch.allclose(fitted(name, half).predict_proba(NEW), expected, atol=1e-4)
    ignoring = fitted(name, LOGITS, LABELS.masked_fill(torch.arange(1500) >= 1000, -100))
    assert torch.allclose(ignoring(NEW), fitted(name, LOGITS[:1000], LABELS[:1000])(NEW))
    on_probs = fitted(name, LOGITS.softmax(1).numpy(), from_logits=False)
    assert torch.allclose(on_probs.predict_proba(NEW.softmax(1), from_logits=False), on_probs.predict_proba(NEW))
    binary = fitted(name, LOGITS[:, 1] - LOGITS[:, 0], LABELS == 1)
    assert torch.equal(binary(NEW[:, :1]), binary(torch.stack([0 * NEW[:, 0], NEW[:, 0]], 1)))


@every
@pytest.mark.filterwarnings("ignore:The temperature stopped")
@pytest.mark.parametrize("case", ["separable", "one class", "missing class", "one row", "one-hot"])
def test_degenerate_rows_give_a_finite_calibrator_and_a_warning(name, case):
    logits = LOGITS[:60]
    logits, labels = {
        "separable": (logits + 30 * torch.eye(4)[LABELS[:60]], LABELS[:60]),
        "one class": (logits, LABELS[:60] * 0),
        "missing class": (logits, LABELS[:60].clamp_max(2)),
        "one row": (logits[:1], LABELS[:1]),
        "one-hot": (torch.eye(4)[LABELS[:60]].log(), LABELS[:60]),
    }[case]
    if name == "prior_shift" and len(labels.unique()) < 4:  # it divides by each class's share
        with pytest.raises(ValueError, match="needs calibration samples of every class"):
            fitted(name, logits, labels)
        return
    with pytest.warns(UserWarning, match="separable|classified correctly|classes occur"):
        calibrator = fitted(name, logits, labels)
    assert calibrator(NEW.float()).isfinite().all()
    assert calibrator.predict_proba(torch.eye(4).log()).isfinite().all()


@every
def test_use_before_fit_and_another_class_count(name, tmp_path):
    for use in (lambda c: c(NEW), lambda c: c.predict_proba(NEW), lambda c: c.save(tmp_path / "c")):
        with pytest.raises(ValueError, match="not fitted"):
            use(create_calibrator(name))
    with pytest.raises(ValueError, match="fitted on 4 classes"):
        fitted(name).predict_proba(NEW[:, :3])


def test_a_few_of_many_classes_draw_the_advice_to_restrict_the_model():
    wide = torch.cat([LOGITS, LOGITS - 20, LOGITS - 20], dim=1)
    with pytest.warns(UserWarning, match=r"4 of the 12 classes.*--only-classes \(only_classes=True"):
        TemperatureScaling().fit(wide, LABELS)
    with pytest.warns(UserWarning, match=r"4 of the 5 classes.*every class\.$"):
        TemperatureScaling().fit(wide[:, :5], LABELS)


def test_a_loaded_calibrator_does_not_change_with_its_file(tmp_path):
    for name, scale in (("served", 1), ("next", 5)):
        fitted("cord_vector", scale * LOGITS).save(tmp_path / name)
    loaded = load_calibrator(tmp_path / "served")
    before = loaded(NEW)
    shutil.copyfile(tmp_path / "next", tmp_path / "served")
    assert torch.equal(loaded(NEW), before)


def test_other_refusals():
    with pytest.raises(ValueError, match="fitted on logits"):
        fitted("cord_vector").predict_proba(NEW.softmax(1), from_logits=False)
    with pytest.raises(ValueError, match="domains="):
        create_calibrator("robust_isotonic").fit(LOGITS, LABELS)
    with pytest.raises(ValueError, match="not probabilities"):
        fitted("temperature", from_logits=False)
    with pytest.raises(ValueError, match="both"):
        Dirichlet(1.0)


def test_a_solver_that_runs_out_says_so(monkeypatch):
    monkeypatch.setattr("fgr_accel.calibrators._solvers.MAX_ITERATIONS", 1)
    with pytest.warns(UserWarning, match="did not converge"):
        fitted("matrix")
    with pytest.warns(UserWarning, match="stopped at its limit"):
        TemperatureScaling().fit(-LOGITS, LABELS)


@pytest.mark.parametrize(
    ("header", "tensors", "message"),
    [
        ({"format_version": "2"}, {}, "version 2.*Upgrade"),
        ({"format": "pt"}, {}, "not an fgr-accel calibrator"),
        ({"kind": "os.system"}, {}, "unknown kind"),
        ({"settings": '{"future": 1}'}, {}, "newer"),
        ({"num_classes": "7"}, {}, "damaged"),
        ({"num_classes": "100000000"}, {}, "at most 1,000,000 classes"),
        ({}, {"coefficients": torch.full((4, 2), math.nan)}, "not finite"),
    ],
)
def test_bad_files(tmp_path, header, tensors, message):
    fitted("vector").save(path := tmp_path / "c.safetensors")
    stored, stored_header = read_tensors(path)
    save_file(stored | tensors, tmp_path / "bad.safetensors", stored_header | header)
    with pytest.raises(ValueError, match=message):
        load_calibrator(tmp_path / "bad.safetensors")


def test_cut_off_pickled_and_absent_files(tmp_path):
    fitted("vector").save(path := tmp_path / "c.safetensors")
    path.write_bytes(path.read_bytes()[:-8])
    torch.save(fitted("vector"), tmp_path / "pickle.safetensors")
    for file in tmp_path.iterdir():
        with pytest.raises(ValueError, match="cut off or not a safetensors"):
            load_calibrator(file)
    with pytest.raises(FileNotFoundError, match="no calibrator"):
        load_calibrator(tmp_path)


def test_files_of_format_version_1_give_their_recorded_output():
    folder = ROOT / "tests" / "formats" / "calibrator-1"
    recorded = json.loads((folder / "outputs.json").read_text())
    for name, expected in recorded["probabilities"].items():
        probs = load_calibrator(folder / f"{name}.safetensors").predict_proba(recorded["logits"])
        assert probs.numpy() == pytest.approx(np.array(expected), abs=1e-9), name
    assert len(recorded["probabilities"]) == len(list(folder.glob("*.safetensors"))) > 10


@pytest.mark.filterwarnings("ignore")
def test_cross_validation_never_sees_the_row_that_it_scores():
    noise = Predictions(logits=torch.randn(200, 10), labels=torch.arange(200) % 10)
    calibrator = create_calibrator("matrix")
    held_out = cross_validate(calibrator, noise)
    assert calibrator.num_classes is None
    in_sample = calibrator.fit(noise.logits, noise.labels)(noise.logits)
    losses = [metrics.nll(logits, noise.labels, from_logits=True) for logits in (in_sample, held_out.logits)]
    assert losses[0] < math.log(10) < losses[1]
