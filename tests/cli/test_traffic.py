"""The commands for a checkpoint in use: measure, report, predict --out, threshold, check and adapt."""

import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from fgr_accel import load_calibrated, open_images, save_calibrated
from fgr_accel.calibrators import TemperatureScaling, load_calibrator
from fgr_accel.cli import main
from fgr_accel.data._to_label import refuse_unchecked, write_to_label
from fgr_accel.decisions import AcceptThreshold
from fgr_accel.deployment import check
from fgr_accel.predictions import Predictions
from tests.cli.helpers import json_lines
from tests.experiments.common import NAMES, OWN, perfect_model, picture, write_photos

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def tinted(label, seed):
    """So red that the model takes the classes 0 and 2 for 1 and 3."""
    return Image.fromarray((np.asarray(picture(label, seed)) + np.array([110, 0, 0])).clip(0, 255).astype("u1"))


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    root = tmp_path_factory.mktemp("traffic")
    torch.manual_seed(0)
    timm.models.save_for_hf(
        perfect_model(), root / "plain", {"label_names": NAMES}, safe_serialization=True, data_config=OWN
    )
    write_photos(root / "held-out", 25)
    for seed in range(4):  # some wrong labels, so that a temperature has something to fit
        (root / "held-out" / NAMES[seed] / "0.png").rename(root / "held-out" / NAMES[seed - 1] / "wrong.png")
    write_photos(root / "fresh", 25, first=100)
    for folder in ("skewed", "tinted", *(f"few/{name}" for name in NAMES)):
        (root / folder).mkdir(parents=True)
    for row in range(120):
        picture(row % 4 if row < 20 else 0, 200 + row).save(root / "skewed" / f"{row}.png")
        tinted(row % 4, 400 + row).save(root / "tinted" / f"{row}.png")
    for row in range(24):
        tinted(row % 4, 600 + row).save(root / "few" / NAMES[row % 4] / f"{row}.png")
    flags = ["--data", root / "held-out", "--method", "temperature", "--out", root / "model"]
    assert main(["calibrate", *map(str, [root / "plain", *flags])]) == 0
    return root


@pytest.fixture
def run(prepared, tmp_path, monkeypatch, capsys):
    """Runs a command in a copy of the prepared folder, and returns all that it printed."""
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path / "copy"))

    def command(words, status=0):
        capsys.readouterr()
        with warnings.catch_warnings(action="always", category=UserWarning):
            found, printed = main(words.split()), capsys.readouterr()
        assert found == status, printed.out + printed.err
        return printed.out if "--json" in words else printed.out + printed.err

    return command


def true_accuracy(folder):
    """On the tinted images."""
    model = load_calibrated(folder)
    images = torch.stack([model.transform(tinted(row % 4, 900 + row)) for row in range(80)])
    return float((model(images).argmax(1) == torch.arange(80) % 4).float().mean())


def test_measure_and_the_file_of_predict_agree_with_the_model(run):
    model = load_calibrated("model")
    files = sorted(Path("fresh").glob("*/*.png"))
    log_probs = model(torch.stack([model.transform(Image.open(file)) for file in files])).detach()
    nll = torch.nn.functional.nll_loss(log_probs, torch.tensor([NAMES.index(file.parent.name) for file in files]))
    assert "Wrote 100 rows" in run("predict model fresh --out p.csv")
    for command in ("measure model --data fresh --json", "measure p.csv --json"):
        assert json.loads(run(command))["nll"] == pytest.approx(float(nll), rel=1e-4)
    assert Predictions.load("p.csv").classes == NAMES
    assert "with no calibrator" in run("measure model --data fresh --against plain")
    run("report model --data fresh")
    assert "model, uncalibrated" in Path("report.html").read_text(encoding="utf-8")


def test_images_that_fitted_the_checkpoint_are_not_scored(run):
    shutil.copytree("held-out", "fresh", dirs_exist_ok=True)
    printed = run("measure model --data fresh")
    assert "Left out 100 of 200 images, as the model was trained or calibrated on them" in printed
    run("predict model fresh --out p.csv")
    assert int(Predictions.load("p.csv").labelled.sum()) == 100
    assert "calibrated on all 100 images" in run("threshold model --data held-out", 1)


def test_a_file_without_labels_is_measured_once_it_has_them(run):
    run("predict model skewed --out p.csv")
    assert "--true-labels" in run("measure p.csv", 1)
    run("predict model fresh --out labelled.csv")
    assert "would be lost: ['label']" in run("predict model skewed --out labelled.csv", 1)
    run("predict model skewed --out p.csv")
    rows = [f"skewed/{row}.png,{NAMES[row % 4 if row < 20 else 0]}" for row in range(120)]
    Path("truth.csv").write_text("\n".join(["filename,label", *rows]))
    assert json.loads(run("measure p.csv --true-labels truth.csv --json"))["accuracy"] == 1


@pytest.mark.parametrize("labelled", [True, False])
def test_a_stored_calibrator_is_applied_to_a_predictions_file(labelled, run):
    logits = np.random.default_rng(0).normal(size=(30, 4))
    lines = [["id", *(f"logit_{k}" for k in range(4)), *["label"] * labelled]]
    lines += [[f"row{row}", *logits[row], *[row % 4] * labelled] for row in range(30)]
    Path("raw.csv").write_text("\n".join(",".join(map(str, line)) for line in lines))
    run("predict model/calibrator.safetensors raw.csv --out p.csv")
    written = Predictions.load("p.csv", require_labels=False)
    torch.testing.assert_close(written.probs, load_calibrator("model/calibrator.safetensors").predict_proba(logits))
    assert written.row_names == [f"row{row}" for row in range(30)]
    assert written.labels.tolist() == [row % 4 if labelled else -100 for row in range(30)]
    assert "would replace" in run("predict model/calibrator.safetensors raw.csv --out raw.csv", 1)


def test_decisions_are_stored_shown_folded_and_voided(run):
    assert "out of reach" in run("threshold model --data fresh --precision 0.999", 1)
    assert load_calibrated("model").accept is None
    assert "at least 90%" in run("threshold model --data fresh --precision 0.9")
    run("threshold model --data fresh --coverage 0.9")
    model = load_calibrated("model")
    assert "### Decisions" in Path("model/README.md").read_text(encoding="utf-8")
    assert "### Results" in Path("model/README.md").read_text(encoding="utf-8")
    rows = json_lines(run("predict model tinted --json"))
    log_probs = model(images := torch.stack([model.transform(Image.open(row["image"])) for row in rows]))
    assert [row["answer"] for row in rows] == model.decide(images).answers
    assert [len(row["set"]) for row in rows] == model.sets(log_probs).sum(1).tolist()
    assert "\taccept\t{class0}" in run("predict model fresh/class0")

    save_calibrated(model.model, model.calibrator, "model", fold=True)
    folded = load_calibrated("model")
    assert (folded.accept.margin, folded.reference.images) == (model.accept.margin, 100)
    run("threshold model --data fresh --precision 0.8")
    other = TemperatureScaling().fit(log_probs.detach(), torch.arange(120) % 4)
    with pytest.raises(ValueError, match="not fitted for this model and calibrator"):
        save_calibrated(model.model, other, "other", decisions=[model.accept])
    assert load_calibrated(save_calibrated(model.model, other, "model")).accept.settings["precision"] == 0.8
    assert not Path("model/accept.safetensors").exists()
    assert load_calibrated("model").reference is not None


def test_a_rule_or_reference_of_another_model_is_not_used(run):
    AcceptThreshold(0.5).fit(3 * torch.eye(4).repeat(20, 1), torch.arange(80) % 4).save("model/accept.safetensors")
    Path("model/reference.safetensors").write_bytes(b"cut")
    with pytest.warns(
        UserWarning, match="another calibrator, so it is not used|reference.safetensors is not used"
    ) as caught:
        model = load_calibrated("model")
    assert (model.accept, model.reference, len(caught)) == (None, None, 2)


def test_a_plain_checkpoint_is_never_written_into(run):
    assert "Give --out" in run("threshold plain --data fresh --precision 0.9", 1)
    run("threshold plain --data fresh --precision 0.9 --out decided")
    assert load_calibrated("decided").accept.reachable
    assert "Give another folder" in run("adapt model tinted --out model", 1)
    assert "holds another model" in run("adapt model tinted --out plain", 1)


def test_check_gives_a_status_for_each_verdict(run):
    run("threshold model --data fresh --precision 0.9")
    assert "Nothing was found against the stored accept threshold" in run("check model fresh --min-accuracy 0.8")
    assert "short of the lowest accuracy" in run("check model fresh --min-accuracy 0.999", 6)
    assert "class0 from 25% to 8" in run("check model skewed", 3)
    verdict = json.loads(run("check model tinted --labelled few --json", 4))
    assert (verdict["format_version"], verdict["images"], verdict["threshold_holds"]) == (2, 120, False)
    assert verdict["measured_accuracy"]["value"] == pytest.approx(true_accuracy("model"), abs=0.1)
    assert all(Path(file).is_file() for file in verdict["to_label"])


def test_check_lists_and_shows_the_changed_files(run):
    for row in range(25):
        Path(f"tinted/{row}.png").rename(f"fresh/<b>{row}.png")
    verdict = json.loads(run("check model fresh --json --html page.html", 4))
    assert verdict["changed_share"] == pytest.approx(0.2, abs=0.1)
    assert set(verdict["unfamiliar"][:25]) == {f"fresh/<b>{row}.png" for row in range(25)}
    page = Path("page.html").read_text(encoding="utf-8")
    assert (page.count("<img"), "<b>" in page) == (24 + 8, False)


def test_unreadable_files_are_a_change(run):
    for row in range(25):
        Path(f"fresh/cut{row}.png").write_bytes(Path(f"skewed/{row}.png").read_bytes()[:60])
    verdict = json.loads(run("check model fresh --json", 4))
    assert (len(verdict["unreadable"]), verdict["changed_share"]) == (25, pytest.approx(0.2))
    printed = run("check model fresh", 4)
    assert printed.startswith("25 of the files or folders cannot be read")
    assert "adapt" not in printed


def test_a_week_without_a_readable_image_is_a_change_and_stops_no_other_verdict(run):
    Path("empty").mkdir()
    Path("dead").mkdir()
    Path("dead/0.png").touch()
    verdict = json.loads(run("check model fresh empty dead --json", 4))
    assert [part and part["status"] for part in verdict["parts"].values()] == [0, None, None]
    assert "empty holds no readable image" in run("check model fresh empty dead", 4)
    assert run("check model fresh empty --min-accuracy 1", 6).startswith("Look at fresh (too low an accuracy).")


def test_a_folder_in_which_few_of_the_expected_mistakes_were_moved_is_unchecked(prepared, tmp_path):
    files = [prepared / "tinted" / f"{row}.png" for row in range(20)]
    write_to_label(files, [0] * 20, NAMES, 0.6, tmp_path / "few")
    for file in sorted((tmp_path / "few").glob("*/*.png"))[:4]:
        with pytest.raises(ValueError, match="about 8 mistakes were expected"):
            refuse_unchecked(tmp_path / "few")
        file.rename(tmp_path / "few" / NAMES[1] / file.name)
    refuse_unchecked(tmp_path / "few")


def test_several_folders_get_a_verdict_each(run):
    table = run("check model fresh skewed tinted few --html weeks.html", 4).split("| Folder")[1].splitlines()[2:6]
    found = ["no change", "a moved prevalence", "changed images", "too few images to test"]
    assert [row.split("|")[2].strip() for row in table] == found
    assert Path("weeks.html").read_text(encoding="utf-8").count("data:image/png") == 1
    model = load_calibrated("model")
    verdict = check(model, model.reference, ["fresh", "tinted"])
    assert (verdict.images, verdict.parts["fresh"].images) == (220, 100)
    assert {file.parent.name for file in verdict.unfamiliar[:100]} == {"tinted"}


def test_the_models_guesses_are_no_labels_until_someone_has_checked_them(run):
    assert "adapt model tinted --labelled chosen --out adapted" in run("check model tinted --to-label chosen", 4)
    assert "exists" in run("check model tinted --to-label chosen", 1)
    model, files = load_calibrated("model"), sorted(Path("chosen").glob("*/*.png"))
    guesses = model(torch.stack([model.transform(Image.open(file)) for file in files])).argmax(1)
    assert (len(files), [file.parent.name for file in files]) == (50, [NAMES[guess] for guess in guesses])
    for command in ("check model tinted --labelled", "adapt model tinted --labelled", "measure model --data"):
        assert "sorted by the model, and 0 have been moved" in run(f"{command} chosen", 1)

    truths = [NAMES[int(file.stem.partition("-")[2]) % 4] for file in files]
    truths[0] = "_none"
    for file, truth in zip(files, truths, strict=True):
        file.rename(Path("chosen", truth, file.name))
    right = [file.parent.name == truth for file, truth in zip(files, truths, strict=True)]
    verdict = json.loads(run("check model tinted --labelled chosen --json", 4))
    assert verdict["measured_accuracy"]["value"] == pytest.approx(np.mean(right))


@pytest.mark.parametrize("classes", [["../up", "b"], ["crane", "Crane"]], ids=str)
def test_classes_that_cannot_name_a_folder_are_numbered(classes, prepared, tmp_path):
    write_to_label([prepared / "tinted" / f"{row}.png" for row in (0, 1)], [0, 1], classes, 0.5, tmp_path / "few")
    assert sorted(str(file.relative_to(tmp_path)) for file in tmp_path.rglob("*.png")) == [
        str(Path("few", name)) for name in ("0/01-0.png", "1/02-1.png")
    ]
    (tmp_path / "few" / "UNCHECKED.txt").unlink()
    assert sorted(next(iter(open_images(tmp_path / "few", prepared / "model")))[1].tolist()) == [0, 1]


def test_a_checkpoint_without_a_reference_gets_one_from_data(run):
    assert "--reference-data" in run("check plain tinted", 1)
    assert "--reference-data held-out" in run("check plain tinted --reference-data held-out", 4)
    assert "Give at least 50" in run("check model few", 1)


def test_adapt(run):
    run("threshold model --data fresh --precision 0.9")
    before = true_accuracy("model")
    assert before < 0.8
    assert "stand out from the reference" in run("adapt model tinted")
    assert true_accuracy("adapted") == before
    assert load_calibrated("adapted").accept is None
    assert "calibrator was fitted to 120 unlabelled images of tinted" in Path("adapted/README.md").read_text("utf-8")
    run("check adapted tinted")
    assert "adapted before" in run("adapt adapted fresh --out twice", 1)
    run("export adapted --onnx adapted.onnx")  # it compares the graph with the model
    assert "one new temperature" in run("adapt model tinted --fold --out one")
    load_calibrated("adapted").save("other", fold=True)
    assert load_calibrated("other").calibrator.temperature == load_calibrated("one").calibrator.temperature

    printed = run("adapt model tinted --labelled few --reference-data held-out --out folded")
    assert load_calibrated("folded").summary() in printed
    assert "On the old images the accuracy goes from" in printed
    assert true_accuracy("folded") > 0.95
    served, plain = load_calibrated("folded"), timm.create_model("local-dir:folded", pretrained=True).eval()
    images = served.transform(tinted(0, 0))[None]
    torch.testing.assert_close(plain(images).log_softmax(1), served(images))
    assert "trained or calibrated on all 24" in run("threshold folded --data few", 1)

    assert "copied as it is" in run("adapt model fresh --out same")
    assert load_calibrated("same").accept is not None
