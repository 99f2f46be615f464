"""Files as other tools write them give the right scores and labels, or a message that names the cause."""

import io
import json
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fgr_accel import metrics
from fgr_accel.cli import main
from fgr_accel.predictions import Predictions
from tests.helpers import synthetic

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

Z, Y = (tensor.numpy() for tensor in synthetic(60, 3))
P = np.exp(Z) / np.exp(Z).sum(1, keepdims=True)
NAMES = np.array(["tulip", "aster", "wild rose"])
TOP, RANKS = P.argmax(1), np.argsort(-P, axis=1)
FILES = [f"{row}.jpg" for row in range(60)]
Z2, Y2 = (tensor.numpy() for tensor in synthetic(60, 2))
MARGIN = Z2[:, 1] - Z2[:, 0]
RISK = 1 / (1 + np.exp(-MARGIN))
HIGH, SURE, PAIR = (RISK > 0.5).astype(int), np.maximum(RISK, 1 - RISK), np.array(["tumor", "benign"])


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def wide(pattern, scores=P, members=range(3), **others):
    return pd.DataFrame(scores, columns=[pattern.format(member) for member in members]).assign(**others)


def assert_right(predictions, probs=P, labels=Y, names=("accuracy", "ece", "nll")):
    expected = metrics.measure(Predictions(probs=probs, labels=labels), names=names)
    assert metrics.measure(predictions, names=names) == pytest.approx(expected, abs=1e-6)


def load(frame, **options):
    pd.DataFrame(frame).to_csv("p.csv", index=False)
    return Predictions.load("p.csv", **options)


PLAIN = wide("prob_{}", label=Y)
TABLES = {
    "pandas' default names": wide("{}", y_true=Y),
    "class names alone": wide("{}", members=NAMES, id=range(60), loss=Z[:, 0], actual=NAMES[Y]),
    "class names in another case": wide("Prob {}", members=NAMES, Label=np.char.upper(NAMES[Y])),
    "names first": wide("{}_probability", members=NAMES, max_probability=P.max(1), target=NAMES[Y]),
    "letters": wide("prob_{}", members="ABS", label=np.array([*"ABS"])[Y]),
    "letters first": wide("{}_logit", Z, "XYZ", label=np.array([*"XYZ"])[Y]),
    "letters alone": wide("{}", members="XYZ", label=np.array([*"XYZ"])[Y]),
    "names that complete a word": wide(
        "p_{}", members=("red", "roba", "blue"), label=np.array(["red", "roba", "blue"])[Y]
    ),
    "names like a split's": wide(
        "{}_prob", members=("ALL", "valid", "AML"), label=np.array(["ALL", "valid", "AML"])[Y]
    ),
    "P(class)": wide("P({})", members=NAMES, truth=NAMES[Y]),
    "named logits and a summary": wide("logit_{}", Z, NAMES, logit_max=Z.max(1), label=NAMES[Y]),
    "tidymodels": wide(".pred_{}", members=NAMES, truth=NAMES[Y], **{".pred_class": NAMES[TOP]}),
    "mlr3": wide("prob.{}", members=NAMES, row_ids=range(60), truth=NAMES[Y], response=NAMES[TOP]),
    "caret": wide("{}", members=NAMES, obs=NAMES[Y], pred=NAMES[TOP]),
    "H2O": wide("p{}", predict=TOP, y=Y),
    "all from 1": wide("prob_{}", members=(1, 2, 3), label=Y + 1),
    "columns from 1": wide("V{}", members=(1, 2, 3), label=Y),
    "numbers as names": wide("proba_{}", members=(8, 3, 5), y_test=np.array([8, 3, 5])[Y]),
    "names from the predictions": wide("proba_{}", y_true=NAMES[Y], y_pred=NAMES[TOP]),
    "logits beside probabilities": PLAIN.join(wide("logit_{}", Z)).assign(prob_true=0.5),
    "one-hot columns": wide("prob_{}", members=NAMES).join(pd.get_dummies(NAMES[Y], prefix="label")),
    "transformers' default names": wide("LABEL_{}", label=[f"LABEL_{k}" for k in Y]),
    "lists": pd.DataFrame({"logits": Z.tolist(), "label": Y}),
    "printed tensors": wide("prob_{}", label=[f"tensor({k}, device='cuda:0')" for k in Y]),
    "text of several lines": PLAIN.assign(text='Well, "no",\nnot now, or ever, I said, twice'),
}
WRITERS = {
    "csv": pd.DataFrame.to_csv,
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True, double_precision=15),
    "parquet": pd.DataFrame.to_parquet,
    "xlsx": pd.DataFrame.to_excel,
}


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("name", TABLES)
def test_tables(name, suffix):
    WRITERS[suffix](TABLES[name], f"p.{suffix}")
    assert_right(Predictions.load(f"p.{suffix}"))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        *[(f"p.csv.{suffix}", PLAIN.to_csv) for suffix in ("gz", "bz2", "xz", "zip")],
        ("p.tsv.gz", lambda path: PLAIN.to_csv(path, sep="\t")),
        ("p.txt", lambda path: np.savetxt(path, PLAIN, header=" ".join(PLAIN))),
        ("r.txt", lambda path: PLAIN.set_axis(FILES).to_csv(path, sep=" ", quoting=2, index_label=False)),
        *[
            ("p.json", lambda path, orient=orient: PLAIN.to_json(path, orient=orient, double_precision=15))
            for orient in ("records", "columns", "index", "split", "table")
        ],
        ("p.json", lambda path: Path(path).write_text(json.dumps({"logits": Z.tolist(), "labels": Y.tolist()}))),
        ("p.xlsx", lambda path: PLAIN.to_excel(path, startrow=3, startcol=2, index=False)),
        ("p.npy", lambda path: np.save(path, PLAIN.to_records())),
        ("keras.npz", lambda path: np.savez(path, y_pred=P, y_true=np.eye(3)[Y])),
        ("trainer.npz", lambda path: np.savez(path, predictions=Z, label_ids=Y, metrics={"loss": 1})),
        ("names.npz", lambda path: np.savez(path, y_proba=P, y=NAMES[Y], classes=NAMES)),
        ("folders.npz", lambda path: np.savez(path, probs=P, labels=Y, classes=["0", "2", "1"])),
        ("from_1.npz", lambda path: np.savez(path, probs=P, labels=Y + 1, classes=[1, 2, 3])),
        ("split.npz", lambda path: np.savez(path, test_logits=Z.astype(np.longdouble), test_labels=Y[:, None])),
        ("nested.parquet", pd.DataFrame({"logits": Z[:, None].tolist(), "label": Y}).to_parquet),
        (
            "struct.parquet",
            pd.DataFrame({"probs": wide("{}", members=NAMES).to_dict("records"), "label": NAMES[Y]}).to_parquet,
        ),
    ],
)
def test_formats(name, write):
    write(name)
    assert_right(Predictions.load(name))


@pytest.mark.parametrize(
    "frame",
    [
        {"label": NAMES[Y], "prediction": np.char.title(NAMES[TOP]), "confidence": P.max(1)},
        {"y_true": Y, "y_pred": TOP, "probability": P.max(1)},
        {"label": NAMES[TOP], "score": P.max(1), "true_label": NAMES[Y]},
        {"filename": FILES, "index": TOP, "prob": P.max(1), "target": Y},
        {"filename": FILES, "label": list(NAMES[RANKS]), "prob": list(-np.sort(-P)), "target": NAMES[Y]},
        wide("prob_{}", -np.sort(-P), filename=FILES, target=Y).join(wide("index_{}", RANKS)),
    ],
    ids=["names", "scikit-learn", "pipeline", "timm", "timm top-k", "timm top-k in columns"],
)
def test_the_top_class_alone(frame):
    assert_right(load(frame), names=("accuracy", "ece"))


@pytest.mark.parametrize(
    ("frame", "options"),
    [
        ({"prediction": HIGH, "probability": SURE, "label": Y2}, {}),
        ({"prediction": HIGH, "probability": SURE, "confidence": SURE, "label": Y2}, {}),
        ({"prediction": HIGH, "probability": RISK, "label": Y2}, {}),
        ({"prediction": RISK > 0.2, "probability": RISK, "label": Y2}, {}),
        ({"prediction": HIGH, "probability": 1 - RISK, "label": Y2}, {}),
        ({"prediction": HIGH, "confidence": RISK, "label": Y2}, {}),
        ({"prediction": PAIR[HIGH], "prob": RISK, "label": PAIR[Y2]}, {}),
        ({"prediction": HIGH + 1, "prob": RISK, "label": Y2 + 1}, {}),
        ({"prob_benign": RISK, "label": PAIR[Y2]}, {}),
        ({"prob": RISK, "label": 2 * Y2 - 1}, {}),
        ({"prob_A": 1 - RISK, "prob_B": RISK, "label": np.array([*"AB"])[Y2]}, {}),
        ({"prob_A": 1 - RISK, "label": np.array([*"AB"])[Y2]}, {}),
        ({"prob_negative": 1 - RISK, "label": Y2}, {}),
        ({"prob_positive": RISK, "prob_negative": 1 - RISK, "label": Y2}, {}),
        ({"prob_tumor": RISK, "is_tumor": Y2}, {"label_column": "is_tumor"}),
        ({"prob": RISK, "label": np.array(["No", "Yes"])[Y2]}, {}),
        ({"prob": RISK, "label": PAIR[Y2]}, {"classes": PAIR}),
        ({"logit_0": -MARGIN, "label": Y2}, {"classes": [1, 0]}),
        ({"y_score": RISK, "y_true": Y2}, {"scores": "probs"}),
        ({"True": RISK, "False": 1 - RISK, "label": Y2 == 1}, {}),
    ],
)
def test_two_classes(frame, options):
    assert_right(load(frame, **options), RISK, Y2, ("accuracy", "ece"))


def test_flags_name_what_the_file_does_not(capsys):
    frame = wide("out{}", Z, kind=NAMES[Y], site=["Zürich", "007"] * 30)
    frame.to_csv("p.csv", encoding="cp1252", sep=";", decimal=",")
    flags = ["--encoding", "cp1252", "--scores", "logits", "--score-columns", "out*", "--label-column", "KIND"]
    flags += ["--domain-column", "site", "--classes", *NAMES]
    assert main(["measure", "p.csv", "--json", *flags]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["nll"], list(result["domains"])) == (pytest.approx(metrics.nll(P, Y)), ["007", "Zürich"])
    reading = (
        "Read out0, out1, out2 as logits; kind as the true class; site as the domain. "
        "The classes, in order: tulip, aster, wild rose."
    )
    assert result["reading"] == reading
    for command in (["measure"], ["calibrate", "--method", "temperature"]):
        assert main([*command, "p.csv", *flags]) == 0
        assert capsys.readouterr().out.startswith(f"p.csv: {reading}\n")


def test_labels_in_a_file_of_their_own():
    np.save("logits.npy", Z)
    np.save("y.npy", Y)
    Path("y.txt").write_text("\n".join(NAMES[Y]))
    assert_right(Predictions.load("logits.npy", true_labels="y.npy"))
    assert_right(Predictions.load("logits.npy", true_labels="y.txt", classes=NAMES))
    pd.DataFrame({"filename": FILES, "label": NAMES[Y]})[::-1].to_csv("truth.csv")
    timm = {"filename": FILES, "label": NAMES[TOP], "prob": P.max(1)}
    assert_right(load(timm, true_labels="truth.csv"), names=("accuracy", "ece"))


def test_sheets_and_utf_16():
    with pd.ExcelWriter("p.xlsx") as book:
        PLAIN[:9].to_excel(book, sheet_name="old")
        PLAIN.to_excel(book, sheet_name="new")
    assert_right(Predictions.load("p.xlsx", sheet="new"))
    with pytest.raises(ValueError, match="--sheet"):
        Predictions.load("p.xlsx")
    PLAIN.to_csv("p.txt", sep="\t", encoding="utf-16")
    assert_right(Predictions.load("p.txt", encoding="utf-16"))


def test_classes_reorder_named_columns_for_numbered_labels():
    assert_right(load(wide("prob_{}", P[:, ::-1], NAMES[::-1], label=Y), classes=NAMES))


def test_two_files_with_their_columns_in_different_orders_are_paired():
    frame = wide("prob_{}", members=NAMES, label=NAMES[Y])
    assert metrics.paired_interval(load(frame), load(frame.iloc[:, ::-1]), "accuracy") == (0, 0, 0)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        ({"confidence": P.max(1), "pred": NAMES[TOP], "label": ["wild nose", *NAMES[Y[1:]]]}, "never predicted"),
        (PLAIN.assign(prediction=np.where(P[:, 0] > 0.1, 0, TOP)), "not the class with the highest score"),
    ],
)
def test_a_right_reading_of_an_odd_file_draws_a_warning(frame, message):
    with pytest.warns(UserWarning, match=message):
        load(frame)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (wide("prob_{}", members=NAMES, label=Y), "nothing says which number is which. Give --classes"),
        ({"prob_A": RISK, "prob_B": 1 - RISK, "label": Y2}, "Give --classes"),
        ({"prob_benign": RISK, "label": Y2}, "--classes other benign"),
        ({"logit_0": MARGIN, "label": Y2}, "lone column logit_0"),
        ({"confidence": P.max(1), "pred": NAMES[TOP], "label": ["tulips", *NAMES[Y[1:]]]}, "never predicted"),
        ({"confidence": SURE - 0.2, "pred": HIGH, "label": Y2}, "--scores confidence"),
        ({"prob": SURE, "label": Y2}, "never below 0.5"),
        (PLAIN.assign(prediction=(TOP + 1) % 3), "in another order"),
        (wide("prob_{}", label=TOP, ground_truth=Y), "'label' and 'ground_truth' differ"),
        (wide("logit_{}", label=Y), "--scores probs"),
        (wide("{}", Z, label=Y), "--scores logits"),
        (wide("{}", Z, NAMES, label=NAMES[Y]), "--scores logits"),
        (wide("prob_{}", label=NAMES[Y]), "--classes"),
        (wide("prob_{}", label=Y + 1), "count from 1"),
        (wide("prob_{}", members=NAMES, label=["lily", *NAMES[Y[1:]]]), "lily"),
        ({"logit_0": -MARGIN, "label": Y2}, "--classes 1 0"),
        ({"prob": RISK, "label": PAIR[Y2]}, "the scored one last"),
        ({"prob": RISK, "prediction": Y2, "label": Y2}, "does not agree"),
        ({"confidence": P.max(1), "prediction": TOP, "label": Y + 1}, "from 1 to 3"),
        ({"confidence": P.max(1), "prediction": TOP, "label": ["NA", *Y[1:]]}, "line 2: label is 'NA'"),
        ({"confidence": P.max(1), "prediction": NAMES[TOP], "label": np.array([*"abc"])[Y]}, "no class in common"),
        ({"filename": FILES, "label": NAMES[TOP], "prob": P.max(1)}, "--true-labels"),
        ({"probs": P.tolist(), "labels": [[1, 1, 0]] * 60}, "multi-label"),
    ],
)
def test_an_ambiguous_file_is_refused(frame, message):
    with pytest.raises(ValueError, match=message):
        load(frame)


@pytest.mark.parametrize(("rows", "message"), [([10], "never closed"), ([10, 11], "line 12"), ([10, 40], "line 12")])
def test_stray_quotes_drop_no_rows(rows, message):
    text = PLAIN.assign(file=FILES).to_csv(index=False)
    for row in rows:
        text = text.replace(f",{row}.jpg", f',"{row}.jpg')
    Path("p.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        Predictions.load("p.csv")


@pytest.mark.parametrize(("shape", "message"), [((10**6, 10**6), "memory|cut off"), ((10**6, 10**3), "cut off")])
def test_a_header_that_claims_a_huge_array(shape, message):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": shape})
    np.savez("p.npz", labels=Y)
    with zipfile.ZipFile("p.npz", "a") as archive:
        archive.writestr("logits.npy", header.getvalue())
    with pytest.raises(ValueError, match=message):
        Predictions.load("p.npz")


@pytest.mark.parametrize("name", ["p.csv", "p.csv.gz", "p.csv.zip"])
def test_text_past_the_limit(name, monkeypatch):
    monkeypatch.setattr("fgr_accel.predictions._formats.MOST_BYTES_OF_TEXT", 3000)
    PLAIN.to_csv(name)
    with pytest.raises(ValueError, match="more than 3,000 bytes"):
        Predictions.load(name)


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "csv.bz2", "csv.xz", "csv.zip", "json", "xlsx", "npy", "npz"])
@pytest.mark.parametrize("content", [b"[1, 2]", b"\n\n", b"{}", b"label\n1\n"])
def test_a_file_that_is_something_else_gets_one_line(suffix, content, capsys):
    Path(f"p.{suffix}").write_bytes(content)
    assert main(["measure", f"p.{suffix}"]) == 1
    assert capsys.readouterr().err.startswith(f"error: p.{suffix}: ")


@pytest.mark.parametrize("command", ["measure", "report"])
@pytest.mark.usefixtures("unrendered")
def test_accuracy_near_chance_draws_a_warning(command, capsys):
    warnings.simplefilter("always")
    PLAIN.assign(label=np.roll(Y, 2)).to_csv("p.csv")
    assert main([command, "p.csv"]) == 0
    assert "near chance" in capsys.readouterr().err


@pytest.mark.parametrize(("scale", "decimals"), [(100, 6), (100, 0), (1, 2)])
def test_percentages_and_coarsely_rounded_probabilities(scale, decimals, tmp_path):
    probs = np.random.default_rng(0).dirichlet(np.ones(7), 300)
    table = pd.DataFrame((scale * probs).round(decimals)).add_prefix("prob_").assign(label=probs.argmax(1))
    table.to_csv(tmp_path / "p.csv", index=False)
    read = Predictions.load(tmp_path / "p.csv")
    np.testing.assert_allclose(read.probs, probs, atol=1e-7 if decimals > 2 else 0.02)
    assert ("percentages" if scale == 100 else "rounded probabilities") in read.reading
    table.drop(columns="prob_6").assign(label=0).to_csv(tmp_path / "cut.csv", index=False)
    with pytest.raises(ValueError, match="not probabilities"):
        Predictions.load(tmp_path / "cut.csv")
