"""The `fgr-accel` commands on the simulated device, which they take for the best one here."""

import json

import pytest
import torch

from fgr_accel import load_calibrated
from fgr_accel.cli import main
from fgr_accel.decisions import AcceptThreshold, PredictionSets
from fgr_accel.deployment import Reference, adapt
from fgr_accel.hub import load_checkpoint
from tests.cli.helpers import checkpoint_and_photos, json_lines
from tests.device.simulated import DEVICE, record_waits
from tests.helpers import synthetic


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    checkpoint_and_photos(path := tmp_path_factory.mktemp("commands"), 126)
    return path


@pytest.fixture
def devices(folder, monkeypatch):
    """The devices of the batches that reach the model while it is not being saved."""
    monkeypatch.chdir(folder)
    monkeypatch.delenv("ACCELERATE_USE_CPU", raising=False)
    monkeypatch.setattr("fgr_accel.calibrators._shift._network._STEPS", 10)
    monkeypatch.setattr("fgr_accel.hub._card_metrics.Evaluation.diagram", lambda *_: None)
    seen = set()

    def note(module, inputs):
        if isinstance(module, torch.nn.Linear) and len(inputs[0]) > 2:  # a save tries two images on the CPU
            seen.add(str(inputs[0].device))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield seen


@pytest.mark.parametrize("flags", ["--method temperature --fold", "--method isotonic --cord", "--method shift_aware"])
def test_calibrate_and_predict_give_the_cpus_results(flags, devices, tmp_path, capsys):
    results = []
    for choice, device in (("--device cpu", "cpu"), ("", DEVICE)):
        devices.clear()
        out = tmp_path / device[:3]
        assert main([*f"calibrate model --data photos --batch-size 128 {flags} {choice} --out".split(), str(out)]) == 0
        assert main(["predict", str(out), *f"photos/cat --json --top 3 {choice}".split()]) == 0
        assert devices == {device}
        assert {value.device.type for value in load_checkpoint(out).calibrator.buffers()} <= {"cpu"}
        rows = json_lines(capsys.readouterr().out)
        results.append([[row.get("unfamiliarity", 0), *(entry["confidence"] for entry in row["top"])] for row in rows])
    assert len(results[0]) == 42
    torch.testing.assert_close(results[1], results[0], atol=1e-3, rtol=0)


def test_predict_waits_for_each_batch_and_not_for_each_image(devices):
    counts = []
    for size in (42, 21):
        with record_waits() as waits:
            assert main(f"predict model photos/cat --device sim --batch-size {size}".split()) == 0
        counts.append(len(waits))
    assert counts[1] - counts[0] <= 3  # to send the images, and to read the logits and the calibrated output


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_commands_for_traffic_give_the_cpus_results(devices, tmp_path, capsys):
    results = []
    for device in ("cpu", DEVICE):
        devices.clear()
        common, out = f"model photos --reference-data photos --device {device}", tmp_path / device[:3]
        assert main(f"check {common} --json".split()) == 0
        accuracy = json.loads(capsys.readouterr().out)["accuracy"]
        assert main(f"adapt {common} --labelled photos --out {out}".split()) == 0
        assert main(f"threshold model --data photos --coverage 0.9 --device {device} --out {out}-sets".split()) == 0
        assert devices == {device}
        capsys.readouterr()
        sets = load_calibrated(f"{out}-sets").sets
        confidence = load_calibrated(out).calibrator(3 * torch.eye(1, sets.num_classes)).exp().max().item()
        results.append([accuracy, confidence, sets.measured["mean_size"]])
    assert results[1] == pytest.approx(results[0], rel=0.01)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("labels", [0, 40])
def test_adapting_to_changed_images_gives_the_cpus_result(labels):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 4, 1), torch.nn.BatchNorm2d(4), torch.nn.Flatten(), torch.nn.Linear(16, 3)
    network, images, results = torch.nn.Sequential(*layers).eval(), torch.randn(200, 3, 2, 2), []
    classes, dark = network(images).argmax(1), 0.5 * images[100:] - 3
    for device in ("cpu", DEVICE):
        reference = Reference().fit(network.to(device), [(images[:100], classes[:100])])
        few = [(dark[:labels], classes[100 : 100 + labels])] if labels else None
        results.append(adapt(network, reference, [dark], labelled=few).decide(dark).probabilities)
    torch.testing.assert_close(*results, atol=0.01, rtol=0)


@pytest.mark.parametrize("rule", [AcceptThreshold(0.5), PredictionSets(per_class=True)], ids=repr)
def test_a_decision_rule_does_not_wait(rule):
    logits, labels = synthetic()
    on_device = logits.float().to(DEVICE)
    rule.fit(on_device, labels.to(DEVICE))
    with record_waits() as waits:
        decided = rule(on_device)
    assert waits == []
    assert torch.equal(decided.cpu(), rule(logits))
