"""Who may use a run folder, what is reused, and the places where the recipe must also work."""

import io
import json
import runpy
import shutil
import sys

import pytest
import torch
from accelerate.state import AcceleratorState
from safetensors import SafetensorError

from fgr_accel import load_calibrated
from fgr_accel.experiments import Config, Experiment, parse_config, reproduce, run_experiment
from fgr_accel.experiments._results import results_table
from fgr_accel.hub import load_checkpoint
from tests.experiments.common import NAMES, TINY, picture, train, trained_weights, write_photos
from tests.helpers import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_two_runs_cannot_claim_one_folder(photos, tmp_path):
    settings = TINY | {"data": photos, "output": str(tmp_path)}
    with Experiment(Config(**settings, lr=1e-3)):
        with pytest.raises(ValueError, match=r"Another run is at work .*lr was 0\.001"):
            run_experiment(Config(**settings, lr=1e-5))
        with Experiment(Config(**settings | {"method": "focal"}, lr=1e-3)):  # the same settings may share it
            assert "lr: 0.001" in (tmp_path / "config.yaml").read_text()
    with Experiment(Config(**settings, lr=1e-5)):  # the first left no work there
        assert "lr: 1.0e-05" in (tmp_path / "config.yaml").read_text()


def test_another_number_of_workers_restarts_nothing(photos, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sweep = ["cifar10", "--scale", "smoke", "--method", "ce", "--workers"]
    for workers, epochs in ((3, 3), (0, 0)):
        train(None, data=photos, workers=workers, save_checkpoint=False)
        reproduce(ROOT / "recipes" / "configs", [*sweep, str(workers)])
        assert capsys.readouterr().out.count(": loss") == epochs


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_unfinished_run_of_the_first_release_is_refused_and_left_as_it_is(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "formats" / "unfinished-run-1", tmp_path / "run")
    before = contents(folder)
    with pytest.raises(ValueError, match=r"begun by fgr-accel 0\.1\.0, whose runs cannot be resumed"):
        run_experiment(parse_config(["--config", str(folder / "config.yaml"), "--output", str(folder)]))
    assert contents(folder) == before


def test_the_settings_and_results_of_the_first_release_open():
    folder = ROOT / "tests" / "formats" / "run-1"
    assert parse_config(["--config", str(folder / "config.yaml")]).max_images == 64
    assert "Shifted" in results_table([json.loads((folder / "fgr-results.json").read_text())])


def test_a_folder_is_found_by_its_record_and_finished_runs_of_the_first_format_are_shown(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = train(None, data=photos, save_checkpoint=False)
    folder = next(tmp_path.glob("runs/*")).rename("runs/photos-0123abcd")
    record = json.loads((folder / "run.json").read_text())
    del record["settings"]["refresh"], record["preprocessing"]["channels"]  # that format left these out
    (folder / "run.json").write_text(json.dumps(record | {"format_version": 1}))
    assert train(None, data=photos, save_checkpoint=False) == runs  # their times too, so nothing was trained
    with pytest.raises(ValueError, match="cannot be resumed"):
        train(None, data=photos, save_checkpoint=False, seed=1)


def test_a_failed_write_and_a_cut_state_are_named(photos, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise SafetensorError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("accelerate.Accelerator.save_state", fail)
        with pytest.raises(OSError, match="state-1 could not be written"):
            train(tmp_path, data=photos, save_checkpoint=False)
    train(tmp_path, data=photos, save_checkpoint=False)
    (tmp_path / "ce-seed0" / "results.json").unlink()
    (optimizer,) = tmp_path.glob("*/*/state-1/optimizer.bin")
    optimizer.write_bytes(optimizer.read_bytes()[:500])
    with pytest.raises(ValueError, match=r"state-1 cannot be loaded.*to train from the start"):
        train(tmp_path, data=photos, save_checkpoint=False)


def test_under_a_launcher_that_compiles(photos, tmp_path, monkeypatch):
    settings = {"data": photos, "method": "fgr_wide", "epochs": 2, "select": "ece", "compare": "pseudocal"}
    train(tmp_path / "eager", **settings)
    AcceleratorState._reset_state(reset_partial_state=True)
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "eager")
    train(tmp_path / "compiled", **settings)
    eager, compiled = (load_checkpoint(tmp_path / name / "fgr_wide-seed0").model for name in ("eager", "compiled"))
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict())


def test_on_a_standard_output_without_greek_letters(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    train(tmp_path / "写真", data=photos, method="dual_focal", save_checkpoint=False)
    reproduce(
        ROOT / "recipes" / "configs", ["cifar10", "--scale", "smoke", "--method", "ce", "--output", str(tmp_path)]
    )
    printed = sys.stdout.buffer.getvalue().decode("cp1252")
    assert "Dual focal (gamma = 1)" in printed
    assert printed.count("Conf. - acc.") == 2
    assert len(trained_weights(tmp_path / "写真"))


def flat_loop(monkeypatch, *flags):
    monkeypatch.setattr(sys, "argv", ["accelerate_loop.py", *map(str, flags)])
    runpy.run_path(str(ROOT / "recipes" / "accelerate_loop.py"), run_name="__main__")


def test_the_flat_loop_takes_a_folder_to_a_calibrated_checkpoint(tmp_path, monkeypatch):
    flags = ["--data", write_photos(tmp_path / "photos", each=50), "--out", tmp_path / "out", "--batch-size", 16]
    flat_loop(monkeypatch, *flags)
    model = load_calibrated(tmp_path / "out")
    top = model(torch.stack([model.transform(picture(label, 999)) for label in range(4)])).argmax(1)
    assert [model.labels[index] for index in top] == NAMES
    digests = load_checkpoint(tmp_path / "out").digests
    assert (len(digests.trained), len(digests.calibrated)) == (150, 50)
    with pytest.raises(SystemExit, match="not empty"):
        flat_loop(monkeypatch, *flags)
