"""The commands on a risk, and on several labels."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from fgr_accel import load_calibrated, metrics
from fgr_accel.calibrators import load_calibrator
from fgr_accel.cli import main
from fgr_accel.predictions import Predictions
from tests.helpers import risks
from tests.hub.models import NAMES, make

LOGITS, LABELS = risks(400, 3)
SCORES = {f"logit_{name}": LOGITS[:, k].numpy() for k, name in enumerate(NAMES)}
LISTS = [[name for name, present in zip(NAMES, row, strict=True) if present] for row in LABELS]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        assert main(command.split()) == status, capsys.readouterr().err
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


def rare_disease(name, seed, prevalence=0.02, rows=5000):
    random = np.random.default_rng(seed)
    labels = (random.random(rows) < prevalence).astype(int)
    logits = 1.5 * random.normal(1.5 * labels) - 1.125 + np.log(0.25)
    np.savez(name, logits=logits, labels=labels)
    return logits, labels


def test_an_overstated_risk_is_said_first_and_repaired(run):
    rare_disease("p.npz", 0)
    first = run("measure p.npz").split("\n\n")[1].splitlines()[0]
    assert first.startswith("The risk of class 1 is over-predicted about 6.")
    printed = run("calibrate p.npz")
    assert printed.index("over-predicted") < printed.index("auto chose platt")
    rare_disease("new.npz", 1)
    run("predict calibrator.safetensors new.npz --out new.csv")
    assert "The risk of class 1 is calibrated" in run("measure new.csv")
    summary = json.loads(run("measure p.npz --json"))
    assert summary["ece"] == metrics.measure(Predictions.load("p.npz"))["ece"] != summary["risk_ece"]
    assert sum(part["rows"] for part in summary["risk_curve"]) == 5000
    run("report p.npz --out r.html")


def test_the_rare_class_is_named_when_it_comes_first(run):
    logits, labels = rare_disease("p.npz", 0)
    np.savez("p.npz", logits=-logits, labels=1 - labels)
    assert "the rarer class, ill, is over-predicted about 6." in run("measure p.npz --classes ill well")


@pytest.mark.parametrize("flag", ["--prevalence 0.02", "--prevalence 0.98 0.02", "--unlabelled new.npz"])
def test_calibrate_for_another_prevalence(run, flag):
    rare_disease("p.npz", 0, prevalence=0.4)
    logits, _ = rare_disease("new.npz", 1, rows=50_000)
    np.savez("new.npz", logits=np.stack([0 * logits, logits], 1))
    run(f"calibrate p.npz {flag}")
    assert float(load_calibrator(".").predict_proba(logits)[:, 1].mean()) == pytest.approx(0.02, abs=0.006)
    assert "Leave out --method" in run(f"calibrate p.npz {flag} --method vector", 1)


FILES = {
    "a column for each.csv": SCORES | {f"label_{name}": LABELS[:, k].numpy() for k, name in enumerate(NAMES)},
    "bare names in another order.csv": {name.upper(): LABELS[:, k].bool() for k, name in [*enumerate(NAMES)][::-1]}
    | SCORES,
    "joined names.csv": SCORES | {"labels": ["|".join(row) for row in LISTS]},
    "printed lists.csv": SCORES | {"labels": LISTS},
    "printed arrays.csv": {"logits": LOGITS.tolist()} | {"labels": list(LABELS.float().numpy())},
    "lists of names.parquet": SCORES | {"labels": LISTS},
    "lists of numbers.jsonl": {"logits": LOGITS.tolist(), "labels": [row.nonzero()[:, 0].tolist() for row in LABELS]},
    "matrices.npz": {"probs": LOGITS.sigmoid(), "labels": LABELS},
}


@pytest.mark.parametrize("name", FILES)
def test_files_of_several_labels(name, tmp_path):
    path = tmp_path / name
    if path.suffix == ".npz":
        np.savez(path, **FILES[name])
    elif path.suffix == ".jsonl":
        pd.DataFrame(FILES[name]).to_json(path, orient="records", lines=True)
    else:
        getattr(pd.DataFrame(FILES[name]), f"to_{path.suffix[1:]}")(path, index=False)
    read = Predictions.load(path, task="multilabel")
    assert torch.equal(read.labels, LABELS)
    assert torch.allclose(read.probs.logit() if read.logits is None else read.logits, LOGITS)
    read.save(tmp_path / "own.safetensors")
    assert torch.equal(Predictions.load(tmp_path / "own.safetensors").labels, LABELS)
    with pytest.raises(ValueError, match=r"\w"):  # without the task, it is never taken for one class a row
        Predictions.load(path)


def test_several_labels_from_a_file_to_a_calibrated_file(run, tmp_path):
    pd.DataFrame(FILES["a column for each.csv"] | {"domain": ["a", "b"] * 200}).to_csv("p.csv", index=False)
    assert "--task multilabel" in run("measure p.csv", 1)
    assert "Its risk is off, or in doubt, in 2 of the 2 domains." in run("measure p.csv --task multilabel")
    run("calibrate p.csv --task multilabel")
    run("predict calibrator.safetensors p.csv --out q.csv")
    summary = json.loads(run("measure q.csv --against p.csv --task multilabel --json"))
    assert list(summary["labels"]) == NAMES
    assert summary["against"]["differences"]["risk_ece"]["high"] < 0
    run("report p.csv q.csv --task multilabel")
    assert "Is the risk right?" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Leave out --method" in run("calibrate p.csv --task multilabel --method temperature", 1)


def test_several_labels_from_a_checkpoint_and_images(run, tmp_path):
    model, processor = make("transformers")
    model.config.problem_type, model.config.id2label = "multi_label_classification", dict(enumerate(NAMES))
    for part in (model, processor):
        part.save_pretrained("model")
    random = np.random.default_rng(0)
    for folder in ("held", "test"):
        (tmp_path / folder).mkdir()
        for index in range(60):
            Image.fromarray(random.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(f"{folder}/{index}.png")
        columns = {name: LABELS[:60, k] for k, name in enumerate(NAMES)}
        table = pd.DataFrame({"file_name": [f"{index}.png" for index in range(60)], **columns})
        table.to_csv(f"{folder}/metadata.csv", index=False)
    run("calibrate model --data held --fold")
    calibrated = load_calibrated("calibrated")
    images = torch.stack([calibrated.transform(Image.open(f"test/{index}.png")) for index in range(60)])
    probs = calibrated(images).exp().detach()
    summary = json.loads(run("measure calibrated --data test --json"))
    assert summary["risk_brier"] == pytest.approx(metrics.brier(probs, LABELS[:60], task="multilabel"), abs=1e-5)
    answer = json.loads(run("predict calibrated test/0.png --json --top 3"))
    assert {top["label"]: top["confidence"] for top in answer["top"]} == pytest.approx(
        dict(zip(NAMES, probs[0].tolist(), strict=True)), abs=1e-5
    )
    run("predict calibrated test --out p.csv")
    assert Predictions.load("p.csv", require_labels=False).task == "multilabel"
    by_file = json.loads(run("measure p.csv --true-labels test/metadata.csv --json"))
    assert by_file["risk_brier"] == pytest.approx(summary["risk_brier"], abs=1e-5)
    for command in ("check calibrated test", "threshold calibrated --data test"):
        assert "multi-label" in run(command, 1)


@pytest.mark.parametrize("flags", ["--task multilabel", "--method vector"])
def test_a_calibrator_finds_its_columns_by_name_and_keeps_the_ids(run, flags):
    labels = FILES["a column for each.csv"] if "task" in flags else {"label": np.array(NAMES)[LABELS.argmax(1)]}
    table = pd.DataFrame({"study_id": np.arange(400) + 7000} | SCORES | labels)
    table.to_csv("p.csv", index=False)
    table.iloc[:, ::-1].to_csv("reversed.csv", index=False)
    table.rename(columns=lambda name: name.replace("owl", "hen")).replace("owl", "hen").to_csv("other.csv", index=False)
    run(f"calibrate p.csv {flags}")
    for name in ("p", "reversed"):
        run(f"predict calibrator.safetensors {name}.csv --out {name}-out.csv")
    assert pd.read_csv("p-out.csv").equals(pd.read_csv("reversed-out.csv"))
    assert pd.read_csv("p-out.csv").filename.equals(table.study_id)
    assert "['owl', 'hen'] are in only one" in run("predict calibrator.safetensors other.csv", 1)


def test_slips_in_a_file_of_several_labels(run):
    truth = {name: LABELS[:, k].numpy() for k, name in enumerate(NAMES)}
    table = pd.DataFrame(truth | {f"{name}_pred": LOGITS[:, k].sigmoid().numpy() for k, name in enumerate(NAMES)})
    command = "measure p.csv --task multilabel --score-columns *_pred --scores probs"
    table.to_csv("p.csv", index=False)
    assert "The classes, in order: cat, dog, owl." in run(command)
    table.rename(columns={"dog": "hound"}).to_csv("p.csv", index=False)
    assert "no column for ['dog']" in run(command, 1)
    table.assign(cat=table.cat.where(table.index != 3)).to_csv("p.csv", index=False)
    assert "line 5: cat is empty. Write 0 if the label is absent, or -100" in run(command, 1)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_auto_leaves_several_labels_alone_where_platt_scaling_would_harm_them(run):
    logits = 2 * torch.randn(40, 60)  # calibrated already, and too few to fit 120 values
    np.savez("p.npz", logits=logits, labels=torch.bernoulli(logits.sigmoid()).long())
    assert "auto chose none" in run("calibrate p.npz --task multilabel")
    torch.testing.assert_close(load_calibrator(".").predict_proba(logits), logits.sigmoid())
