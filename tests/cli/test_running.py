"""Devices, batches, threads, several processes and `--import`. tests/device has the commands on a device."""

import collections
import sys
import threading

import pytest
import torch

from fgr_accel import open_images
from fgr_accel.calibrators import _storage
from fgr_accel.cli import main
from fgr_accel.hub import load_checkpoint
from fgr_accel.workflow._models import choose_device
from tests.cli.helpers import checkpoint_and_photos, json_lines, launch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint_and_photos(tmp_path, 23)  # five batches of 5, so one process has more, and the last batch is short


def run(command):
    return main(command.split())


def opened(tmp_path):
    return [(tmp_path / f"opened-{rank}.txt").read_text().splitlines() for rank in (0, 1)]


def test_two_processes_predict_what_one_does(tmp_path, capsys):
    command = "predict model photos --json --top 3 --batch-size 5 --device cpu"
    assert run(command) == 0
    expected = json_lines(capsys.readouterr().out)
    assert json_lines(launch(command)) == expected
    first, second = opened(tmp_path)
    assert (len(first), len(second)) == (13, 10)
    assert sorted(first + second) == sorted(row["image"] for row in expected)


def test_two_processes_calibrate_as_one_does(tmp_path, capsys):
    command = "calibrate model --data photos --method vector --batch-size 5 --device cpu --out "
    assert run(command + "one") == 0
    assert launch(command + "two") == capsys.readouterr().out.replace("Wrote one", "Wrote two")
    one, two = load_checkpoint("one"), load_checkpoint("two")
    assert torch.equal(one.calibrator.coefficients, two.calibrator.coefficients)
    assert one.digests.calibrated.tolist() == two.digests.calibrated.tolist()
    first, second = opened(tmp_path)
    assert (len(first), len(second)) == (2 * 13, 2 * 10)  # once to hash them, and once for the model
    assert list(collections.Counter(first + second).values()) == [2] * 23
    assert [path.name for path in tmp_path.glob("wrote-*")] == ["wrote-0.txt"]


def test_under_a_launcher_only_the_first_process_runs_a_command_without_images(monkeypatch, capsys):
    launcher = {"TORCHELASTIC_RUN_ID": "run", "RANK": 1, "WORLD_SIZE": 2, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2}
    for name, value in launcher.items():
        monkeypatch.setenv(name, str(value))
    for command in ("measure absent.csv", "report absent.csv", "calibrate absent.csv", "push absent me/model"):
        monkeypatch.setattr("sys.argv", ["fgr-accel", *command.split()])
        assert main() == 0
    assert capsys.readouterr() == ("", "")
    assert run("predict model photos --json") == 0  # a launched script's own call is not shared out
    assert len(json_lines(capsys.readouterr().out)) == 23


def test_batches_and_threads_do_not_change_the_result(tmp_path, capsys):
    (tmp_path / "photos" / "cat" / "broken.png").write_text("no image")
    results = []
    for flags in ("--batch-size 1 --workers 1", "--batch-size 7 --workers 3"):
        assert run(f"predict model photos --json {flags}") == 1
        printed, error = capsys.readouterr()
        assert "1 file(s)" in error
        results.append({row["image"]: row["top"][0]["confidence"] for row in json_lines(printed)})
    assert list(results[0]) == list(results[1])
    assert len(set(results[0].values())) == 23
    assert results[1] == pytest.approx(results[0], abs=1e-4)


def test_images_are_loaded_side_by_side_and_one_batch_ahead(monkeypatch):
    loader = open_images("photos", "model", batch_size=2, workers=4)
    together, loaded, open_image = threading.Barrier(4, timeout=30), [], loader.images.open

    def waiting(row, channels):
        together.wait()  # it opens only once two batches are being loaded at the same time
        loaded.append(row)
        return open_image(row, channels)

    monkeypatch.setattr(loader.images, "open", waiting)
    assert len(next(iter(loader))[0]) == 2
    assert sorted(loaded) == sorted(loader.order[:4])


@pytest.mark.parametrize(
    ("kind", "count", "asked", "local_index", "expected"),
    [
        (None, 0, None, 1, "cpu"),
        ("cuda", 2, None, 0, "cuda:0"),
        ("cuda", 2, None, 1, "cuda:1"),
        ("cuda", 2, "cuda", 3, "cuda:1"),
        ("cuda", 2, "cuda:0", 1, "cuda:0"),
        ("cuda", 2, "cpu", 1, "cpu"),
        ("mps", 1, None, 0, "mps:0"),
    ],
)
def test_the_choice_of_a_device(kind, count, asked, local_index, expected, monkeypatch):
    monkeypatch.delenv("ACCELERATE_USE_CPU", raising=False)
    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda **_: kind and torch.device(kind))
    monkeypatch.setattr("torch.accelerator.device_count", lambda: count)
    assert choose_device(asked, local_index) == torch.device(expected)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict model photos --device gpu", "Choose --device from cpu"),
        ("predict model photos --device cuda:99", "no device 'cuda:99'"),
        ("predict model photos --batch-size 0", "at least 1"),
        ("calibrate model --data photos --workers 0", "at least 1"),
        ("calibrate p.npz --device cpu", "Leave it out"),
        ("predict model photos --import absent_module", "cannot be imported"),
        ("predict model photos --import mine.py", "not a file"),
    ],
)
def test_refusals(command, message, capsys):
    assert run(command) == 1
    assert message in capsys.readouterr().err


def test_running_out_of_memory_names_the_cure(monkeypatch, capsys):
    def overflow(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("fgr_accel.calibrators.Calibrator.run", overflow)
    assert run("predict model photos") == 1
    assert "--batch-size 32. Lower that" in capsys.readouterr().err


def test_a_calibrator_of_ones_own_is_opened_only_with_import(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "flattening.py").write_text(
        "from fgr_accel.calibrators import Calibrator\n"
        "class Flat(Calibrator):\n"
        "    def fit_values(self, rows): return {'factor': 0}\n"
        "    def log_proba(self, logits): return (logits * self.factor.to(logits)).log_softmax(1)\n"
    )
    assert run("calibrate model --data photos --method flattening:Flat") == 0
    pushed = []
    monkeypatch.setattr("huggingface_hub.get_token", lambda: "token")
    monkeypatch.setattr("fgr_accel.hub._remote._commit", lambda *arguments: pushed.append(arguments))
    for command in ("push calibrated me/model", "predict calibrated photos --json"):
        del sys.modules["flattening"], _storage._CLASSES["flattening:Flat"]  # as in a new process
        assert run(command) == 1
        assert "--import MODULE" in capsys.readouterr().err
        assert "flattening" not in sys.modules
        assert run(f"{command} --import flattening") == 0
    assert len(pushed) == 1
    assert json_lines(capsys.readouterr().out)[0]["top"][0]["confidence"] == pytest.approx(1 / 3)
