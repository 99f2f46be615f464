"""Each fit against an independent solver."""

import numpy as np
import pytest
import torch
from scipy import optimize
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn import functional as F

from fgr_accel import calibrators as c, metrics
from fgr_accel.predictions import Predictions
from tests.helpers import synthetic

LOGITS, LABELS = synthetic(800, 3)
LOGITS = LOGITS + torch.tensor([1.0, 0, -1]) + 0.3 * LOGITS.roll(1, 1)
NEW = synthetic(200, 3, seed=1)[0]


def nll(logits, labels=LABELS):
    return float(F.cross_entropy(logits, labels))


@pytest.mark.parametrize("scale", [0.01, 1, 200])
@pytest.mark.parametrize("rows", [800, 20_000])
def test_temperature(scale, rows):
    logits, labels = synthetic(rows, temperature=scale)
    expected = optimize.minimize_scalar(lambda t: nll(logits / np.exp(t), labels), bracket=(-1, 1)).x
    assert c.TemperatureScaling().fit(logits, labels).temperature == pytest.approx(np.exp(expected), rel=1e-5)


@pytest.mark.parametrize(("name", "by_nll"), [("cifar10", 1.096), ("cifar100", 1.052)])
def test_published_temperatures(shared, name, by_nll):
    arrays = np.load(shared / "logits" / f"{name}_resnet50_brier.npz")
    fits = [c.TemperatureScaling(goal).fit(arrays["val_logits"], arrays["val_labels"]) for goal in ("ece", "nll")]
    assert [fit.temperature for fit in fits] == pytest.approx([1.1, by_nll], abs=5e-4)


def test_matrix_scaling_is_logistic_regression():
    expected = LogisticRegression(C=np.inf, tol=1e-12, max_iter=1000).fit(LOGITS, LABELS).predict_proba(NEW)
    assert c.MatrixScaling().fit(LOGITS, LABELS).predict_proba(NEW).numpy() == pytest.approx(expected, abs=1e-4)


def softened(logits):
    probs = (logits / c.TemperatureScaling().fit(LOGITS, LABELS).temperature).softmax(1)
    return (probs * 800 / 801 + 1 / 801 / 3).log()


@pytest.mark.parametrize(
    ("calibrator", "features", "full", "ridges"),
    [
        (c.VectorScaling(), lambda z: z, False, (0, 0, 0)),
        (c.Dirichlet(0.6, 0.3), lambda z: z.log_softmax(1), True, (0, 0.1, 0.1)),
        (c.StructuredVectorScaling(), softened, False, (3 / 800, 0, 3 / 800)),
        (c.StructuredMatrixScaling(), softened, True, (3 / 800, 6 / 800, 3 / 800)),
    ],
)
def test_linear_maps_against_autograd_on_their_formulas(calibrator, features, full, ridges):
    change, bias = torch.zeros(3, 3).double().requires_grad_(), torch.zeros(3).double().requires_grad_()
    eye, inputs = torch.eye(3).double(), features(LOGITS)
    optimizer = torch.optim.LBFGS([change, bias], max_iter=500, tolerance_change=1e-15, line_search_fn="strong_wolfe")

    def apply(x):
        return x + x @ (change if full else change * eye).T + bias

    def closure():
        optimizer.zero_grad()
        terms = [change * eye, change * (1 - eye), bias]
        loss = F.cross_entropy(apply(inputs), LABELS) + sum(
            r * (t**2).sum() for r, t in zip(ridges, terms, strict=True)
        )
        loss.backward()
        return loss

    optimizer.step(closure)
    assert torch.allclose(calibrator.fit(LOGITS, LABELS).predict_proba(NEW), apply(features(NEW)).softmax(1), atol=1e-4)


def test_a_full_matrix_for_many_classes():
    logits, labels = synthetic(1500, 140)
    fits = [kind().fit(logits, labels) for kind in (c.StructuredMatrixScaling, c.StructuredVectorScaling)]
    assert nll(fits[0](logits), labels) < nll(fits[1](logits), labels) < nll(logits, labels)


def test_ensemble_temperature_against_expectation_maximisation():
    labels = torch.where(torch.arange(800) < 200, torch.randint(3, (800,)), LABELS)
    temperature = c.TemperatureScaling().fit(LOGITS, labels).temperature
    parts = torch.stack([(LOGITS / temperature).softmax(1), LOGITS.softmax(1), LOGITS * 0 + 1 / 3], 2)
    own, weights = parts[torch.arange(800), labels], torch.ones(3).double() / 3
    for _ in range(5000):
        weights = (own * weights / (own @ weights)[:, None]).mean(0)
    assert weights[2] > 0.01
    assert torch.allclose(c.EnsembleTemperature().fit(LOGITS, labels).predict_proba(LOGITS), parts @ weights, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"pooled": True}, {"after_temperature": True}])
def test_isotonic_against_scikit_learn(options):
    logits = torch.cat([LOGITS[:400], LOGITS[:400]])  # ties, with other labels
    scale = c.TemperatureScaling().fit(logits, LABELS).temperature if "after_temperature" in options else 1
    probs, new, hits = (logits / scale).softmax(1).numpy(), (NEW / scale).softmax(1).numpy(), np.eye(3)[LABELS]
    mapped = np.empty_like(new)
    for k in range(3):
        rows = (probs.ravel(), hits.ravel()) if "pooled" in options else (probs[:, k], hits[:, k])
        mapped[:, k] = IsotonicRegression(out_of_bounds="clip").fit(*rows).predict(new[:, k]) + 1e-9 * new[:, k]
    got = c.Isotonic(**options).fit(logits, LABELS).predict_proba(NEW).numpy()
    assert got == pytest.approx(mapped / mapped.sum(1, keepdims=True), abs=1e-8)


def test_histogram_binning_by_hand():
    calibrator = c.HistogramBinning(4).fit([0.1, 0.25, 0.2, 0.9], [0, 1, 0, 1], from_logits=False)
    assert calibrator.frequencies[:, 1].tolist() == pytest.approx([1 / 3, 0.375, 0.625, 1])
    assert calibrator.predict_proba([0.6], from_logits=False).tolist()[0] == pytest.approx([0.375, 0.625])


@pytest.mark.parametrize("seed", range(4))
def test_robust_isotonic_against_a_general_solver(seed):
    rng = np.random.default_rng(seed)
    levels, domains = np.linspace(0.1, 0.9, 6), rng.integers(3, size=600)
    index = rng.integers(6, size=600)
    labels = rng.random(600) < levels[index] ** np.array([0.4, 1, 2.5])[domains]

    def errors(values):
        return np.array([((values[index] - labels)[domains == e] ** 2).mean() for e in range(3)])

    limits = {"type": "ineq", "fun": lambda x: np.concatenate([x[6] - errors(x[:6]), np.diff(x[:6])])}
    expected = optimize.minimize(lambda x: x[6], [*levels, 1], constraints=limits, tol=1e-12).fun
    fits = [c.Isotonic(robust=r).fit(levels[index], labels, from_logits=False, domains=domains) for r in (True, False)]
    robust, naive = (errors(fit.predict_proba(levels, from_logits=False)[:, 1].numpy()).max() for fit in fits)
    assert robust == pytest.approx(expected, abs=1e-5)
    assert robust < naive


def test_robust_temperature_against_a_grid_and_with_one_domain():
    logits, labels = synthetic(800)
    logits[400:] *= 6
    fit = c.TemperatureScaling(robust=True).fit(logits, labels, domains=["a"] * 400 + ["b"] * 400)

    def worst(t):
        return max(nll(z / t, y) for z, y in zip(logits.chunk(2), labels.chunk(2), strict=True))

    assert worst(fit.temperature) <= min(map(worst, np.linspace(1, 14, 500))) + 1e-8
    for kind in (c.TemperatureScaling, c.Isotonic):
        alone = kind(robust=True).fit(logits, labels, domains=[0] * 800)
        assert torch.allclose(alone(logits), kind().fit(logits, labels)(logits))


def test_selection_prefers_the_invariant_model_above_the_floor():
    rng = np.random.default_rng(0)
    labels, domains = rng.integers(2, size=8000), np.arange(8000) % 2

    def model(flip):
        return Predictions(probs=0.4 + 0.2 * (labels ^ (rng.random(8000) < flip)), labels=labels, domains=domains)

    models = {"invariant": model(0.25), "spurious": model(np.array([0.05, 0.25])[domains]), "constant": model(0.5)}
    assert c.select_model(models, 0.7).name == "invariant"
    assert c.select_model(models, 0.8).name == "spurious"
    assert c.select_model(models, 0.7).figures["spurious"]["mean_ece"] == pytest.approx(0.1, abs=0.02)
    with pytest.raises(ValueError, match="No candidate"):
        c.select_model(models, 0.9)


@pytest.mark.parametrize("soft", [False, True])
def test_pseudocal_against_its_steps(soft):
    model, batches = nn.Sequential(nn.Linear(6, 4), nn.Dropout()), (torch.randn(300, 6) * 3).split(64)
    calibrator = c.PseudoCal(soft=soft).fit(model, iter({"image": batch} for batch in batches))
    assert model.training
    generator, logits, labels = torch.Generator().manual_seed(0), [], []
    with torch.no_grad():
        for batch in batches:
            for a, b in zip(batch, batch[torch.randperm(len(batch), generator=generator)], strict=True):
                p, q = model[0](a).softmax(0), model[0](b).softmax(0)
                if p.argmax() != q.argmax():
                    logits.append(model[0](0.65 * a + 0.35 * b))
                    labels.append((0.65 * p + 0.35 * q if soft else p).argmax())
    assert calibrator.temperature == pytest.approx(c.TemperatureScaling().fit(logits, labels).temperature, rel=1e-4)
    assert metrics.tpcr(NEW[:, [0, 1, 2, 2]], calibrator(NEW[:, [0, 1, 2, 2]]), from_logits=True) == 0
    with pytest.raises(ValueError, match="Shuffle"):
        c.PseudoCal().fit(model, [torch.ones(8, 6)])


def test_a_matrix_that_separates_only_some_classes_is_held_back():
    labels = torch.where(LOGITS[:, 2] > LOGITS[:, 0], 2, torch.arange(800) % 2)
    with pytest.warns(UserWarning, match="no finite best fit"):
        calibrator = c.MatrixScaling().fit(LOGITS, labels)
    assert calibrator(NEW).min() > -100


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_candidate_that_has_the_classes_the_wrong_way_round_loses_and_stops_nothing():
    logits, labels = synthetic(400, 2)
    domains = np.arange(400) % 2
    models = {
        name: Predictions(logits=sign * logits, labels=labels, domains=domains)
        for name, sign in (("right", 1), ("reversed", -1))
    }
    assert c.select_model(models, 0.7).name == "right"
    with pytest.raises(ValueError, match="do not match"):
        c.TemperatureScaling().fit(-logits, labels)
