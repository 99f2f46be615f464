import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

from fgr_accel.cli import main
from fgr_accel.predictions import Predictions
from tests.helpers import ROOT, synthetic

LOGITS, LABELS = synthetic(6, 12)
PROBS = LOGITS.softmax(1).numpy()
DOMAINS = ["café", "b; c", "007"] * 2
FRAME = pd.DataFrame({**{f"prob_{k}": PROBS[:, k] for k in range(12)}, "label": LABELS, "domain": DOMAINS})
CSV = FRAME.to_csv(index=False)
FORMS = {
    "clean": CSV,
    "semicolons and decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "BOM and CRLF": "\ufeff" + CSV.replace("\n", "\r\n"),
    "upper-case headers": FRAME.rename(columns=lambda name: f" {name.upper().replace('_', ' ')} ").to_csv(index=False),
    "empty rows": "\n" + CSV.replace("\n", "\n\n,,,\n"),
    "title": 'Labels, probs; and "more\nlabel\n\n' + CSV,
    "numpy.savetxt": "# " + CSV,
    "separator hint": "sep=,\n" + CSV,
    "index column": FRAME.to_csv(),
    "columns sorted as text": FRAME[sorted(FRAME)].to_csv(index=False),
    "trailing separators": CSV.replace("\n", ",\n"),
    "float labels and other columns": FRAME.assign(label=LABELS.double(), path="a.png", confidence=2).to_csv(),
    "joined files": FRAME[:2].to_csv(index=False) + FRAME[2:].to_csv(index=False),
}


def assert_is_the_sample(predictions):
    assert np.array_equal(predictions.probs, PROBS)
    assert torch.equal(predictions.labels, LABELS)
    assert predictions.domains.tolist() == DOMAINS


@pytest.mark.parametrize("form", FORMS)
def test_csv_as_people_save_it(tmp_path, form):
    (tmp_path / "p.CSV").write_bytes(FORMS[form].encode())
    assert_is_the_sample(Predictions.load(tmp_path / "p.CSV"))


def test_other_formats(tmp_path):
    Predictions(probs=PROBS, labels=LABELS, domains=DOMAINS, classes=range(12)).save(tmp_path / "a.safetensors")
    np.savez(tmp_path / "b.npz", Probs=PROBS, labels=LABELS, domains=DOMAINS, unused=np.array([{}]))
    FRAME.astype({"domain": "category"}).to_parquet(tmp_path / "c.parquet")
    pd.DataFrame({"probs": list(PROBS), "label": LABELS, "domain": DOMAINS}).to_parquet(tmp_path / "d.parquet")
    for path in tmp_path.iterdir():
        assert_is_the_sample(Predictions.load(path))
    assert Predictions.load(tmp_path / "a.safetensors").classes[11] == "11"
    save_file({"logits": LOGITS.bfloat16(), "labels": LABELS, "domains": LABELS * 2}, tmp_path / "foreign.safetensors")
    assert Predictions.load(tmp_path / "foreign.safetensors").logits.dtype == torch.bfloat16


def test_one_column_and_top_label_files(tmp_path):
    (tmp_path / "a.csv").write_text("prob_1,label\n25%,False\n")
    (tmp_path / "b.csv").write_text("true_label,pred_label,confidence\n3,4,0.5\n")
    assert Predictions.load(tmp_path / "a.csv").probs.tolist() == [[0.75, 0.25]]
    Predictions.load(tmp_path / "b.csv").save(tmp_path / "b.safetensors")
    top = Predictions.load(tmp_path / "b.safetensors")
    assert (top.labels, top.predictions, top.confidences, top.probs) == (3, 4, 0.5, None)


def test_format_version_1_still_loads():
    stored = Predictions.load(ROOT / "tests" / "formats" / "predictions-1.safetensors")
    assert (stored.logits.tolist(), stored.labels.tolist()) == ([[1, 2], [4, 3]], [1, -100])
    assert (stored.domains.tolist(), stored.classes) == (["fog/3", "clean"], ["cat", "dog"])


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def interrupted(tensors, path, header):
        path.write_text("half")
        raise KeyboardInterrupt

    Predictions(probs=PROBS, labels=LABELS, domains=DOMAINS).save(tmp_path / "p.safetensors")
    monkeypatch.setattr("fgr_accel._core.files.save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        Predictions(logits=LOGITS, labels=LABELS).save(tmp_path / "p.safetensors")
    (only,) = tmp_path.iterdir()
    assert_is_the_sample(Predictions.load(only))


def text(content):
    return lambda path: path.write_bytes(content if isinstance(content, bytes) else content.encode())


def cut(write):
    return lambda path: (write(path), path.write_bytes(path.read_bytes()[:-30]))


def stamped(kind, version):
    header = {"format": f"fgr-accel/{kind}", "format_version": version}
    return lambda path: save_file({"labels": LABELS}, path, header)


@pytest.mark.parametrize(
    ("suffix", "write", "message"),
    [
        ("csv", text("prob_0,prob_1,label\nnan,1,0"), "NaN"),
        ("csv", text("prob_0,prob_1,label\n-2,3,0"), "If they are logits"),
        ("csv", text("prob_0,prob_1,label\n0.5,0.48,0"), "rounded"),
        ("csv", text('logits,label\n"[0.5 ... 1.5]",0'), "not a number"),
        ("csv", text("prob_0,prob_1,label\n0,1,2"), "out of range"),
        ("csv", text("Title\nprob_0,prob_1,label\n\n0,1,cat"), "line 4: label is 'cat'"),
        ("csv", text("prob_0,prob_1,label\n0,,1"), "line 2: prob_1 is empty"),
        ("csv", text("logit_0,logit_2,label\n0,1,1"), "out of range"),
        ("csv", text("prob_0,PROB_0,label\n0,1,1"), "has both"),
        ("csv", text("prob,logit,label\n0,1,1"), "both logits and prob"),
        ("csv", text("score_0,score_1,label\n0,2,1"), "--scores logits"),
        ("csv", text("prob_0,prob_1,kind\n0,1,1"), "no label"),
        ("csv", text("logit_0,logit_1,label\n0,5,1,5,1"), "misaligned"),
        ("csv", text("logit_0;logit_1;label\n1,234;1.5;1"), "decimal mark"),
        ("csv", text("prob_0,prob_1,label\n"), "no rows"),
        ("csv", text(""), "empty"),
        ("csv", text(CSV.encode("utf-16")), "UTF-8"),
        ("csv", cut(text(CSV)), "cut off"),
        ("npz", lambda path: np.savez(path, probs=PROBS, labels=LABELS[:5]), "Unequal lengths"),
        ("npz", lambda path: np.savez(path, probs=PROBS.astype(object), labels=LABELS), "pickled"),
        ("npz", cut(lambda path: np.savez(path, probs=PROBS, labels=LABELS)), "cut off"),
        ("parquet", cut(FRAME.to_parquet), "cut off"),
        ("parquet", FRAME.assign(prob_3=np.nan).to_parquet, "NaN"),
        ("parquet", pd.DataFrame({"probs": [[1.0], [0.5, 0.5]], "label": 0}).to_parquet, "differ in length"),
        ("safetensors", cut(Predictions(probs=PROBS, labels=LABELS).save), "cut off"),
        ("safetensors", stamped("predictions", "2"), "Upgrade"),
        ("safetensors", stamped("calibrator", "1"), "not an fgr-accel predictions file"),
        ("pt", lambda path: torch.save(LOGITS, path), "If the file holds logits"),
        ("csv", lambda path: None, "no file"),
    ],
)
def test_a_bad_file_gets_one_line_and_a_failing_status(tmp_path, capsys, suffix, write, message):
    write(tmp_path / f"bad.{suffix}")
    assert main(["measure", str(tmp_path / f"bad.{suffix}")]) == 1
    printed, (line,) = (stream.splitlines() for stream in capsys.readouterr())
    assert not printed
    assert message in line
    assert f"bad.{suffix}" in line
