"""The registry of methods, and a user's own loss and calibrator in the recipes."""

import json
import sys

import pytest
import torch

from fgr_accel.calibrators import VectorScaling, _storage
from fgr_accel.experiments import Config, Experiment, evaluate_checkpoint, parse_config, reproduce
from fgr_accel.experiments._config import facts_of
from fgr_accel.experiments._methods import Method, method_info
from tests.experiments.common import TINY, train, trained_weights
from tests.helpers import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SOURCE = """
import torch
from fgr_accel.calibrators import Calibrator

class Smoothed(torch.nn.CrossEntropyLoss):
    def __init__(self, share=0.0):
        super().__init__(label_smoothing=share)

class Flat(Calibrator):
    def fit_values(self, rows):
        return {"scale": 0.0}

    def log_proba(self, logits):
        return (self.scale.to(logits) * logits).log_softmax(1)

def per_row(logits, labels):
    return torch.nn.functional.cross_entropy(logits, labels, reduction="none")
"""


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """The module `my_methods` in the current directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "my_methods.py").write_text(SOURCE)
    yield tmp_path / "my_methods.py"
    sys.modules.pop("my_methods", None)


def test_a_method_needs_an_objective():
    with pytest.raises(TypeError, match="objective"):
        Method("poly", "PolyLoss")
    with pytest.raises(TypeError, match="needs an objective"):
        Method("poly", "PolyLoss", None)


def test_every_setting_says_what_it_affects():
    assert {facts_of(key)["affects"] for key in Config.model_fields} == {"training", "scoring", "neither"}


def test_ones_own_loss_trains_as_ours_and_new_source_is_a_new_run(mine, photos, capsys):
    settings = {"data": photos, "method": ["label_smoothing", "my_methods:Smoothed"], "save_checkpoint": False}
    settings["method_args"] = {"label_smoothing": {"smoothing": 0.3}, "my_methods:Smoothed": {"share": 0.3}}
    train("run", **settings)
    assert "| Smoothed " in capsys.readouterr().out
    torch.testing.assert_close(trained_weights("run", "my_*"), trained_weights("run", "label_smoothing"))
    before = train("run", **settings)
    assert ": loss" not in capsys.readouterr().out

    mine.write_text(SOURCE.replace("label_smoothing=share", "label_smoothing=3 * share"))
    del sys.modules["my_methods"]
    after = train("run", **settings)
    assert capsys.readouterr().out.count(": loss") == 1
    assert after[0] == before[0]
    assert after[1]["test"] != before[1]["test"]


@pytest.mark.parametrize("loss", ["label_smoothing", "my_methods:Smoothed", "weighted_ce"])
def test_a_loss_under_the_augmentations_keeps_its_own_settings(loss, mine, photos):
    settings = {"data": photos, "save_checkpoint": False, "method": [loss, f"views_only+{loss}", f"fgr_wide+{loss}"]}
    settings["method_args"] = {
        "label_smoothing": {"smoothing": 0.3},
        "my_methods:Smoothed": {"share": 0.3},
        "weighted_ce": {"weights": [1, 2, 3, 9]},
        "views_only": {"rho": 0},
    }
    *_, wide = train("run", **settings)
    alone = trained_weights("run", f"{loss[:3]}*")
    torch.testing.assert_close(trained_weights("run", "views_only+*"), alone)
    assert not torch.allclose(trained_weights("run", "fgr_wide+*"), alone)
    assert 20 < wide["validation"][0]["filtered_rows"] < 60


def test_what_can_go_under_the_augmentations(mine, capsys):
    assert method_info("fgr_wide+dual_focal").searches_gamma
    for name in ("fgr_wide+mixup", "fgr_wide+focl", "fgr+focal", "fgr_wide+fgr", "focal+fgr_wide"):
        with pytest.raises(ValueError, match=r"write fgr_wide\+LOSS"):
            Config(method=name)
    with pytest.raises(ValueError, match="of fgr_wide and of focal apart"):
        Config(method="fgr_wide+focal", method_args={"fgr_wide+focal": {"gamma": 1}})
    mine.with_name("c.yaml").write_text("method: 'fgr_wide+my_methods:Smoothed'")
    with pytest.raises(SystemExit):
        parse_config(["--config", "c.yaml"])
    assert "add --import my_methods\n" in capsys.readouterr().err
    assert "my_methods" not in sys.modules


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--method", "fgr_wide+focal", "--gamma", "2"], "--method-args '{focal: {gamma: 2}}'"),
        (["--method-args", "{weighted_ce: {weights: [1, 2]}}"], "weighted_ce, which would not run"),
        (["--method", "focal", "--method-args", "{gamma: 1}"], "under its method's name"),
        (["--kinds", "color"], "kinds: choose from warp"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(flags, message, capsys):
    with pytest.raises(SystemExit):
        parse_config(flags)
    assert message in capsys.readouterr().err


def test_class_weights_balance_the_classes_unless_they_are_given():
    def weights(**settings):
        return method_info("weighted_ce").make_objective({"weighted_ce": settings}, None, torch.tensor([10, 30]))

    assert weights().class_weights.tolist() == pytest.approx([1.5, 0.5])
    assert weights(weights=[1, 4]).class_weights.tolist() == pytest.approx([0.4, 1.6])
    with pytest.raises(ValueError, match="each of the 2 classes"):
        weights(weights=[1, 2, 3])


def test_ones_own_calibrator_is_scored_saved_and_loaded_again(mine, photos, capsys, monkeypatch):
    (run,) = train("run", data=photos, calibrator="my_methods:Flat")
    assert "ECE, Flat %" in capsys.readouterr().out
    assert run["post_hoc"]["my_methods:Flat"]["clean"]["nll"] == pytest.approx(torch.tensor(4.0).log().item())

    del sys.modules["my_methods"]
    monkeypatch.delitem(_storage._CLASSES, "my_methods:Flat")
    command = ["run/ce-seed0", "--data", photos, "--shifts", "none"]
    with pytest.raises(ValueError, match="my_methods"):
        evaluate_checkpoint(command)
    assert "my_methods" not in sys.modules
    scored = evaluate_checkpoint([*command, "--import", "my_methods"])
    assert scored["test_calibrated"]["clean"] == pytest.approx(run["post_hoc"]["my_methods:Flat"]["clean"])

    mine.write_text(SOURCE.replace('"scale": 0.0', '"scale": 0.5'))
    with pytest.raises(ValueError, match="the source of my_methods:Flat changed"):
        train("run", data=photos, calibrator="my_methods:Flat")


def test_both_are_in_a_sweeps_table_which_is_drawn_again_without_them(mine, capsys):
    configs, flags = ROOT / "recipes" / "configs", ["--method", "my_methods:Smoothed", "ce"]
    folder = reproduce(configs, ["cifar10", "--scale", "smoke", *flags, "--compare", "my_methods:Flat"])
    table = (folder / "results.md").read_text(encoding="utf-8")
    assert "| Smoothed: Flat " in table
    del sys.modules["my_methods"]
    reproduce(configs, [str(folder / "results.json")])
    assert (folder / "results.md").read_text(encoding="utf-8") == table
    assert "my_methods" not in sys.modules


def test_a_config_file_imports_nothing_by_itself(mine, capsys):
    mine.with_name("c.yaml").write_text("method: [ce, 'my_methods:Smoothed']")
    with pytest.raises(SystemExit):
        parse_config(["--config", "c.yaml"])
    assert "add --import my_methods" in capsys.readouterr().err
    assert "my_methods" not in sys.modules
    assert parse_config(["--config", "c.yaml", "--import", "my_methods"]).method[1] == "my_methods:Smoothed"


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("my_methods:per_row", "Take the mean"),
        ("my_methods:Flat", "must be a loss"),
        ("my_methods:Absent", "has no 'Absent'"),
        ("absent:Loss", "cannot be imported"),
    ],
)
def test_what_is_no_loss_is_refused(mine, photos, method, message):
    with pytest.raises(ValueError, match=message):
        train("run", data=photos, method=method)
    assert not mine.with_name("run").exists()


def test_the_stages_take_a_calibrator_that_was_fitted_by_hand(photos, tmp_path):
    with Experiment(Config(**TINY, data=photos, output=str(tmp_path), save_checkpoint=False)) as experiment:
        trained = experiment.train("ce", 0)
        by_hand = VectorScaling().fit(torch.randn(50, 4), torch.arange(50) % 4)
        calibrators = experiment.calibrate(trained) | {"by hand": by_hand}
        scores = experiment.score(trained, calibrators)
        folder = experiment.save(trained, calibrators, scores)
        experiment.report()
    test = scores.predictions["test"]
    clean = test[test.domains == "clean"]
    expected = torch.nn.functional.nll_loss(by_hand(clean.logits), clean.labels).item()
    stored = json.loads((folder / "results.json").read_text())
    assert stored["post_hoc"]["by hand"]["clean"]["nll"] == pytest.approx(expected, rel=1e-5)
