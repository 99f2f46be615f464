import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy import optimize
from sklearn.isotonic import IsotonicRegression

from fgr_accel.calibrators import TemperatureScaling
from fgr_accel.data._benchmarks.wilds import read_civilcomments, read_poverty
from fgr_accel.data._catalogue import write_miniature
from fgr_accel.data._splits import load_splits
from fgr_accel.experiments import Config, _post_hoc_methods, run_experiment
from fgr_accel.experiments._scoring import summarise
from fgr_accel.experiments._sweeps import _colored_mnist as colored_mnist
from fgr_accel.experiments._tasks import _wilds
from fgr_accel.predictions import Predictions
from tests.helpers import synthetic

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for name in ("office_home", "cifar10", "fmow", "iwildcam", "civilcomments", "poverty"):
        write_miniature(name, folder)
    return folder


def train(root, output, **settings):
    tiny = {"model": "cifar_wide_resnet26_10", "model_args": {"layers": [1], "channels": [8]}, "epochs": 1, "gamma": 1}
    tiny |= {"data": "office_home", "batch_size": 16, "shifts": "fog", "severities": 1, "save_checkpoint": False}
    tiny["method"] = "fgr"
    return run_experiment(Config(**tiny | settings, data_root=str(root), output=str(output)))


@pytest.mark.parametrize("penalty", ["clove", "irmv1", "coral"])
def test_a_penalty_changes_the_training_beside_fgr(root, tmp_path, penalty):
    folders = [train(root, tmp_path / str(w), penalty=penalty, method_args={penalty: {"weight": w}}) for w in (0, 100)]
    first, second = (load_file(next(folder.glob("*/*/state-1/model.safetensors"))) for folder in folders)
    assert not torch.equal(first["stem.0.weight"], second["stem.0.weight"])
    assert json.loads((folders[1] / "results.json").read_text())["runs"][0]["validation"][0]["steps"] == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": "cifar10"}, "has no domains"),
        ({"data": "digits"}, "no column 'domain'.*--domain-column"),
        ({"train_domain": "art"}, "the one domain 'Art'"),
        ({"domains_per_batch": 5}, "from 1 to 4"),
        ({"method": "coral", "freeze_backbone": True}, "frozen"),
        ({"data": "poverty", "method": "ce", "test_domain": "A"}, "reproduce.py"),
    ],
)
def test_refused_before_training(root, tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        train(root, tmp_path / "run", **{"method": "clove"} | settings)
    assert not (tmp_path / "run").exists()


def test_one_source_domain(root):
    splits = load_splits(str(root / "OfficeHomeDataset_10072016"), train_domain="product")
    assert {name: set(part.domains) for name, part in splits.unseen.items()} == {
        f"Product → {d}": {d} for d in ("Art", "Clipart", "Real World")
    }
    assert {domain for part in splits.parts()[:3] for domain in part.domains} == {"Product"}


def test_official_groups(root):
    test = load_splits(str(root / "fmow_v1.1"), validate_in_domain=True)
    assert set(test.validation.domains) == {"2011"}
    groups = test.unseen["test"].groups
    assert (groups.shape[1], set(groups.sum(1))) == (3, {0, 1})  # a country without a region is in no group

    comments = read_civilcomments(root / "civilcomments_v1.0")[0]["test"]
    assert comments.groups.sum(1).max() == 2
    assert [("rude" in comments.table[row]) for row in comments.rows] == comments.labels.tolist()
    wrong = comments.groups[:, 2]  # toxic comments that mention the third identity
    logits = torch.tensor(2.0 * (comments.labels ^ wrong) - 1)
    assert (
        summarise(
            Predictions(logits=torch.stack([-logits, logits], 1), labels=comments.labels), groups=comments.groups
        )["worst_group"]
        == 0
    )

    for fold, country, held in (("A", "angola", "benin"), ("E", "kenya", "angola")):
        parts = read_poverty(root / "poverty_v1.1", fold)[0]
        assert set(parts["test"].domains) == {country}
        assert not {country, held} & {*parts["train"].domains, *parts["validation"].domains}


def test_iwildcam_is_scored_and_can_be_selected_by_macro_f1(root, tmp_path, capsys):
    logits, labels = torch.eye(4)[[0, 0, 1, 3]], [0, 1, 1, 1]  # class 3 is predicted, but does not occur
    metrics = summarise(Predictions(logits=logits, labels=labels), macro_f1=True)
    assert metrics["macro_f1"] == pytest.approx((2 / 3 + 2 / 4) / 2)

    folder = train(root, tmp_path, data="iwildcam", method="ce", epochs=3, lr=0.05, select="macro_f1")
    assert "Macro F1 %" in capsys.readouterr().out
    log = json.loads(next(folder.glob("*/*/log.json")).read_text())["epochs"]
    (run,) = json.loads((folder / "results.json").read_text())["runs"]
    assert run["validation"][0]["macro_f1"] == max(entry["macro_f1"] for entry in log)


def test_isotonic_regression_pooled_and_robust():
    random = np.random.default_rng(0)
    output, domains = np.sort(random.normal(size=24)), np.arange(24) % 3 == 0
    target = output * np.where(domains, 3, 1) + random.normal(size=24)
    assert _wilds.fit_isotonic(output, target, None)(output) == pytest.approx(
        IsotonicRegression().fit_transform(output, target)
    )

    def errors(values):
        return np.array([np.mean((values - target)[side] ** 2) for side in (domains, ~domains)])

    limits = {"type": "ineq", "fun": lambda v: [*np.diff(v[:-1]), *(v[-1] - errors(v[:-1]))]}
    best = optimize.minimize(lambda v: v[-1], [*output, 50], constraints=limits, tol=1e-10)
    assert errors(_wilds.fit_isotonic(output, target, domains)(output)).max() == pytest.approx(best.fun, abs=1e-4)


def test_importance_weighted_temperatures_follow_the_target():
    parts = [synthetic(4000, seed=seed, temperature=t) for seed, t in enumerate((1.0, 3.0))]
    logits, labels = map(torch.cat, zip(*parts, strict=True))
    features = torch.randn(8000, 2) + 4 * (torch.arange(8000) >= 4000)[:, None]
    weights = _post_hoc_methods.importance_weights(features, features[4000:], features)
    assert float(weights[4000:].mean() / weights[:4000].mean()) > 3
    assert _post_hoc_methods.cpcs(logits, labels, (torch.arange(8000) >= 4000).double()) == pytest.approx(3, rel=0.1)
    confidence = float(TemperatureScaling().fit(*parts[1]).predict_proba(parts[1][0]).amax(1).mean())
    assert _post_hoc_methods.transcal(parts[1][0], *parts[1], torch.ones(4000).double(), confidence) == pytest.approx(
        3, rel=0.1
    )


def test_the_choice_on_colored_mnist_never_reads_the_test_domain():
    pool = [
        {"accuracy": 0.5, "mean_ece": 0.0},
        {"accuracy": 0.85, "mean_ece": 0.05},
        {"accuracy": 0.7, "mean_ece": 0.01},
    ]
    assert colored_mnist._choose(pool, "mean_ece", 0.65) is pool[2]
    assert colored_mnist._choose(pool, "mean_ece", 0.9) is None
