import numpy as np
import pytest
import torch
from scipy import optimize, special

from fgr_accel import metrics
from fgr_accel.calibrators import CORD, HistogramBinning, Isotonic, VectorScaling, load_calibrator
from tests.helpers import synthetic

P = [[0.7, 0.2, 0.1], [0.5, 0.4, 0.1], [0.1, 0.3, 0.6]]
Q = [[0.6, 0.3, 0.1], [0.3, 0.6, 0.1], [0.1, 0.2, 0.7]]


def test_worked_example():
    cord = CORD().fit_pairs(P, Q)
    assert float(cord.eta) == pytest.approx(-0.333124658, abs=1e-9)
    expected = [[0.516813, 0.362390, 0.120797], [0.461538, 0.461538, 0.076923], [0.126117, 0.252234, 0.621649]]
    assert cord.repair(P, Q).numpy() == pytest.approx(np.array(expected), abs=1e-6)
    new = cord.repair([[0.2, 0.7, 0.1]], [[0.5, 0.45, 0.05]])
    assert new.tolist()[0] == pytest.approx([0.462053, 0.491742, 0.046205], abs=1e-6)


def test_the_pointwise_repair_moves_only_the_changed_row():
    repaired = CORD(pointwise=True).fit_pairs(P, Q).repair(P, Q).numpy()
    assert repaired == pytest.approx(np.array([Q[0], [6 / 13, 6 / 13, 1 / 13], Q[2]]), abs=1e-9)
    assert float(CORD().fit_pairs(P, P).eta) == 0


@pytest.mark.parametrize("seed", range(5))
def test_against_a_direct_constrained_minimisation(seed):
    rng = np.random.default_rng(seed)
    p = rng.dirichlet([1] * 4, 12)
    q = special.softmax(2 * np.log(p) + rng.normal(size=p.shape), 1)
    rows, a = np.arange(12), p.argmax(1)
    b = q[rows, a]
    g = np.where(q.argmax(1) == a, b, (b + p[rows, a]) / 2)
    rho = np.where(np.eye(4)[a], 0, q).max(1) / (1 - b)
    result = optimize.minimize(
        lambda s: (special.rel_entr(g, s) + special.rel_entr(1 - g, 1 - s)).sum(),
        np.full(12, 0.6),
        bounds=[(low, 1 - 1e-9) for low in rho / (1 + rho)],
        constraints={"type": "eq", "fun": lambda s: s.mean() - b.mean()},
        tol=1e-14,
    )
    assert CORD().fit_pairs(p, q).repair(p, q).numpy()[rows, a] == pytest.approx(result.x, abs=2e-5)


def test_wrapping_equals_repairing_the_pair():
    logits, labels = synthetic()
    cord = CORD(VectorScaling()).fit(logits + torch.arange(5), labels)
    p, q = (logits + torch.arange(5)).softmax(1), cord.base.predict_proba(logits + torch.arange(5))
    assert metrics.tpcr(p, q) > 0.05
    assert torch.allclose(cord.predict_proba(logits + torch.arange(5)), CORD().fit_pairs(p, q).repair(p, q), atol=1e-10)


def awkward(rng, classes, dtype):
    """Rows with ties, zeros, a single 1, no preference, and leads of one unit in the last place."""
    smooth = rng.dirichlet([0.5] * classes, 30)
    coarse = rng.multinomial(4, smooth) / 4
    flat = np.full((10, classes), 1 / classes, dtype)
    close = flat.copy()
    close[np.arange(10), rng.integers(classes, size=10)] = np.nextafter(flat[0, 0], dtype(1))
    rows = np.concatenate([smooth, coarse, np.eye(classes)[rng.integers(classes, size=10)], flat, close], dtype=dtype)
    return torch.from_numpy(rng.permutation(rows))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("pointwise", [False, True])
@pytest.mark.parametrize("classes", [2, 3, 1000])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_no_prediction_ever_changes(dtype, classes, pointwise, seed, tmp_path):
    rng = np.random.default_rng(seed)
    p, q, new_p, new_q = (awkward(rng, classes, dtype) for _ in range(4))

    def reloaded(calibrator):
        calibrator.save(tmp_path / "c.safetensors")
        return load_calibrator(tmp_path / "c.safetensors")

    base = [VectorScaling, Isotonic, HistogramBinning][seed]()
    wrapped = reloaded(CORD(base, pointwise=pointwise).fit(p, rng.integers(classes, size=len(p)), from_logits=False))
    repaired = reloaded(CORD(pointwise=pointwise).fit_pairs(p, q)).repair(new_p, new_q)
    logits = new_p.log()
    for before, after in (
        (new_p, repaired),
        (new_p, wrapped.predict_proba(new_p, from_logits=False)),
        (logits, wrapped.predict_proba(logits)),
        (logits, wrapped(logits).exp()),
    ):
        assert after.dtype == p.dtype
        assert torch.allclose(after.sum(1), torch.ones((), dtype=p.dtype))
        assert torch.equal(after.argmax(1), before.argmax(1))
        assert torch.equal(after.log().topk(1).indices[:, 0], before.argmax(1))
    assert metrics.tpcr(logits, wrapped(logits), from_logits=True) == 0
