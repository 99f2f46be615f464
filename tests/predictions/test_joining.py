"""Every score meets its own label and its own class, or the file is refused."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from timm.data import ImageNetInfo

from fgr_accel import metrics
from fgr_accel.predictions import Predictions
from fgr_accel.predictions._predictions import in_class_order
from fgr_accel.predictions._writing import write_csv
from tests.helpers import synthetic

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LOGITS, LABELS = synthetic(40, 3)
P, Y = LOGITS.softmax(1).numpy(), LABELS.numpy()
NAMES = np.array(["sea lion", "owl", "polar bear"])
SEVERAL = (np.random.default_rng(0).random((40, 3)) < P).astype(int)
ROWS, SHUFFLED = np.arange(40), np.random.default_rng(0).permutation(40)
FILES = np.array([f"{row:03}.jpg" for row in range(100, 140)])
IN_FOLDERS = np.array([f"{'ab'[row % 2]}/{row // 2}.png" for row in ROWS])


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(columns, members=NAMES, **options):
    pd.DataFrame(columns | {f"prob_{name}": P[:, k] for k, name in enumerate(members)}).to_csv("p.csv", index=False)
    return Predictions.load("p.csv", **options)


def join(ours, theirs, task, order=SHUFFLED):
    truth = dict(zip(NAMES, SEVERAL.T, strict=True)) if task == "multilabel" else {"diagnosis": NAMES[Y]}
    pd.DataFrame(theirs | truth).iloc[order].to_csv("y.csv", index=False)
    return load(ours, true_labels="y.csv", task=task).labels.numpy()


both_tasks = pytest.mark.parametrize("task", ["multiclass", "multilabel"])


@both_tasks
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"id": ROWS}, {"image_id": ROWS}),
        ({"Bild": FILES}, {"Aufnahme": FILES}),
        ({"Fall": ROWS + 1001}, {"Nummer": [f"{row + 1001:,}" for row in ROWS]}),
        ({"Nr": ROWS}, {"nr": ROWS}),
        ({"": FILES}, {"StudyInstanceUID": FILES}),
        ({"": ROWS, "id": ROWS, "path": FILES}, {"": SHUFFLED.argsort(), "id": SHUFFLED.argsort(), "file": FILES}),
        ({"filename": np.char.add("C:\\data\\val\\", FILES)}, {"image": ROWS + 100}),
        ({"filename": np.char.add("/data/", IN_FOLDERS)}, {"file_name": np.char.add("./", IN_FOLDERS)}),
        ({"patient": ROWS // 8, "slice": ROWS % 8}, {"patient": ROWS // 8, "slice": ROWS % 8}),
    ],
)
def test_labels_are_matched_by_ids_under_any_heading(ours, theirs, task):
    assert np.array_equal(join(ours, theirs, task), SEVERAL if task == "multilabel" else Y)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {"id": FILES}),
        ({"second_guess": NAMES[Y - 1], "width": ROWS % 7}, {}),
        ({"id": FILES}, {}),
        ({"": ROWS}, {"": ROWS + 1}),
        ({"": ROWS}, {"": SHUFFLED * 3}),
    ],
)
def test_labels_go_by_order_where_no_ids_disagree(ours, theirs):
    assert np.array_equal(join(ours, theirs, "multiclass", ROWS), Y)


@both_tasks
@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        ({"id": FILES}, {"id": ["other.jpg", *FILES[1:]]}, "lacks the scores' id '100.jpg'"),
        ({"id": ROWS}, {"id": ROWS + 1}, "lacks"),
        ({"Fall": ROWS + 1001}, {"Nummer": ["n/a", *ROWS[1:] + 1001]}, "lacks"),
        ({"filename": FILES}, {"patient_id": ROWS + 7000}, "lacks"),
        ({"file": np.char.add("train/", FILES)}, {"file": np.char.add("test/", FILES)}, "lacks"),
        ({"patient_id": ROWS // 2}, {"patient_id": ROWS // 2}, "twice"),
        ({"": ROWS}, {"": ROWS}, "another order"),
        ({"rank": ROWS}, {"Nummer": ROWS}, "another order"),
        ({"id": ROWS, "Bild": FILES}, {"id": SHUFFLED.argsort(), "Foto": ["other", *FILES[1:]]}, "lacks"),
    ],
)
def test_ids_that_disagree_are_refused(ours, theirs, message, task):
    with pytest.raises(ValueError, match=message):
        join(ours, theirs, task)


def test_several_samples_may_share_a_label_from_a_longer_table():
    pd.DataFrame({"patient_id": ROWS, "label": NAMES[Y]}).to_csv("y.csv", index=False)
    read = load({"patient_id": SHUFFLED // 2}, true_labels="y.csv")
    assert np.array_equal(read.labels, Y[SHUFFLED // 2])


@pytest.mark.parametrize(
    ("columns", "members", "options"),
    [
        ({"label": (Y + 1) % 3}, NAMES, {"classes": ["Polar_Bear", "sea_lion", "OWL"]}),
        ({"label": (Y + 1) % 3, "label_name": NAMES[Y]}, NAMES, {}),
        ({"label": (Y + 1) % 3, "prediction": (P.argmax(1) + 1) % 3}, NAMES, {}),
        ({"label": (Y + 1) % 3}, ["grade_1", "grade_2", "grade_0"], {}),
        ({"label": np.array(["SeaLion", "Owl", "polar-bear"])[Y]}, NAMES, {}),
    ],
)
def test_named_columns_meet_their_labels(columns, members, options):
    assert metrics.measure(load(columns, members, **options))["nll"] == pytest.approx(metrics.nll(P, Y))


@pytest.mark.parametrize(
    "labels", [{"labels": SEVERAL[:, ::-1].tolist()}, {f"label_{k}": SEVERAL[:, 2 - k] for k in range(3)}]
)
def test_numbered_labels_of_a_multilabel_task_need_the_order(labels):
    with pytest.raises(ValueError, match="--classes"):
        load(labels, task="multilabel")
    read = load(labels, task="multilabel", classes=NAMES[::-1])
    assert np.allclose(read.probs, P[:, ::-1])
    assert np.array_equal(read.labels, SEVERAL[:, ::-1])


def test_an_empty_label_is_no_label_unless_it_may_mean_no():
    read = load({"label": np.where(ROWS < 3, "", NAMES[Y])})
    assert read.labels.tolist() == [-100] * 3 + Y[3:].tolist()
    assert "3 without one are left out" in read.reading
    with pytest.raises(ValueError, match="label is empty"):
        load({"label": np.where(Y == 1, "1", "")}, range(3))


def test_two_models_are_paired_by_their_ids():
    order = Y.argsort(kind="stable")  # within a class, the labels cannot show that the order differs
    other = SHUFFLED[Y[SHUFFLED].argsort(kind="stable")]
    whole = Predictions(probs=P, labels=Y, row_names=FILES)
    assert metrics.paired_interval(whole[order], whole[other], "nll") == (0, 0, 0)
    with pytest.raises(ValueError, match="ids differ"):
        metrics.paired_interval(whole, Predictions(probs=P, labels=Y, row_names=["new", *FILES[:-1]]))


def test_columns_are_put_in_the_order_of_given_names():
    given = Predictions(probs=P, labels=[-100, *Y[1:]], classes=NAMES, row_names=FILES)
    ordered = in_class_order(given, ["OWL", "polar_bear", "sea_lion"])
    assert np.array_equal(ordered.probs, P[:, [1, 2, 0]])
    assert (ordered.labels.tolist(), ordered.row_names) == ([-100, *(Y[1:] - 1) % 3], list(FILES))
    with pytest.raises(ValueError, match=r"\['hen', 'owl'\] are in only one"):
        in_class_order(given, ["hen", "polar bear", "sea lion"])


AWKWARD = ["crane", "crane", "Crane", "=1+1", "-1", "+", "@home", "true", "NA", "7", "1e5", "0,5", "max", "top", "Jr."]
AWKWARD += [
    'say "hi"',
    "a\nb",
    " cat",
    "",
    "[x]",
    "猫",
    "a;b|c",
    "a_prob",
    "class_3",
    "tensor(3)",
    "-100",
    '0: "x"',
    "3d",
]


@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
@pytest.mark.parametrize("seed", range(20))
def test_any_class_names_read_back_and_none_starts_a_formula(seed, task):
    random = np.random.default_rng(seed)
    names = [AWKWARD[at] for at in random.permutation(len(AWKWARD))[: random.integers(2, 12)]]
    shape = (6, len(names))
    labels = random.integers(2, size=shape) if task == "multilabel" else random.integers(len(names), size=6)
    labels[random.integers(6)] = -100
    scores = {"logits": torch.randn(shape)} if seed % 2 else {"probs": torch.randn(shape).softmax(1)}
    extras = {"domains": ["=a", "007"] * 3, "row_names": ["-a.png", *"bcdef"], "task": task}
    saved = Predictions(**scores, labels=labels, classes=names, **extras)
    saved.save("p.csv")
    read = Predictions.load("p.csv")
    assert (read.classes, read.task, read.domains.tolist()) == (names, task, extras["domains"])
    assert torch.equal(read.labels, saved.labels)
    assert all(torch.equal(getattr(read, kind).float(), matrix) for kind, matrix in scores.items())
    with Path("p.csv").open(encoding="utf-8", newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert all(cell[1].isdigit() for cell in cells if cell.startswith(tuple("=+-@")))


def test_imagenet_names_in_batches_with_further_columns():
    info = ImageNetInfo()
    names = [info.index_to_description(index) for index in range(1000)]
    names[134] = names[517] = "crane"
    whole = Predictions(logits=9 * torch.eye(1000)[[0, 517, 134]], labels=[-100, 134, 517], classes=names)
    batches = [(whole[:1], {"set": [["=a", "b"]]}), (whole[1:], {"set": [[], ["c"]]})]
    assert write_csv("p.csv", batches) == 3
    table = pd.read_csv("p.csv", keep_default_na=False)
    assert table.prediction.tolist() == ["tench, Tinca tinca", '517: "crane"', '134: "crane"']
    assert (table.label[0], table["set"].tolist()) == ("", ["'=a; b", "", "c"])
    read = Predictions.load("p.csv")
    assert (read.classes, read.labels.tolist()) == (names, [-100, 134, 517])
    with pytest.raises(ValueError, match=r"would be lost: \['label'"):
        write_csv("p.csv", batches, labelled=False)
    write_csv("q.csv", batches, labelled=False)
    assert Predictions.load("q.csv", require_labels=False).classes == names


def test_the_top_class_alone_reads_back():
    Predictions(confidences=P.max(1), predictions=P.argmax(1), labels=Y, classes=["=a", "b", "NA"]).save("p.csv")
    assert metrics.measure(Predictions.load("p.csv"))["ece"] == pytest.approx(metrics.ece(P, Y))


@pytest.mark.parametrize("names", [["class0", "class1", "class2"], ["LABEL_0", "LABEL_1", "LABEL_2"], ["3", "5", "8"]])
def test_numbered_names_in_their_order_are_written_plainly(names):
    Predictions(probs=P, labels=Y, classes=names).save("p.csv")
    read = Predictions.load("p.csv")
    assert list(pd.read_csv("p.csv"))[-3:] == [f"prob_{name}" for name in names]
    assert (read.classes, read.labels.tolist()) == (names, Y.tolist())
