"""Every loss that a config can name, against a value worked out by hand, and its gradient against differences."""

import math

import pytest
import torch
from scipy import optimize
from torch.nn import functional as F

from fgr_accel.experiments._methods import METHODS
from fgr_accel.losses import MaxEntLoss

PROBS, LABELS = torch.tensor([[0.1, 0.9], [0.4, 0.6]], dtype=torch.float64), torch.tensor([0, 1])
A, B = -math.log(0.1), -math.log(0.6)
BY_HAND = {
    "ce": (A + B) / 2,
    "label_smoothing": (0.975 * (A + B) - 0.025 * math.log(0.9 * 0.4)) / 2,
    "focal": (0.9**3 * A + 0.4**3 * B) / 2,
    "flsd53": (0.9**5 * A + 0.4**3 * B) / 2,
    "dual_focal": (1.8**2 * A + 0.8**2 * B) / 2,
    "brier": (1.62 + 0.32) / 2,
    "mmce": (A + B) / 2 + 2 * math.sqrt(0.81 + 0.16 - 2 * 0.9 * 0.4 * math.exp(-0.3 / 0.4)),
    "bsce_gra": (1.62**2 * A + 0.32**2 * B) / 2,
    "maxent": (0.81 * A + (math.log(4) - 1) * (0.4 + 0.9) + 0.16 * B + (math.log(4 / 3) - 1) * (0.1 + 0.4)) / 2,
}


def loss_of(method, classes):
    return METHODS[method].make_objective({}, 2, torch.ones(classes)).loss


@pytest.mark.parametrize("method", BY_HAND)
def test_by_hand(method):
    assert float(loss_of(method, 2)(PROBS.log(), LABELS)) == pytest.approx(BY_HAND[method])


def test_augmix_by_hand():
    views = torch.tensor([[0.5, 0.5], [0.2, 0.8], [0.8, 0.2]]).log()
    divergence = 2 * (0.2 * math.log(0.4) + 0.8 * math.log(1.6)) / 3
    assert float(loss_of("augmix", 2)(views, torch.tensor([0]))) == pytest.approx(math.log(2) + 12 * divergence)


def test_mixup_blends_images_and_labels_alike_and_takes_an_odd_batch():
    mixup = METHODS["mixup"].make_objective({"mixup": {"alpha": 5.0}}, None, torch.ones(2))
    images, target = mixup.mix(torch.tensor([0, 255, 9], dtype=torch.uint8).view(3, 1, 1, 1), torch.tensor([0, 1, 1]))
    share = float(target[0, 1])
    assert images.flatten().tolist() == pytest.approx([255 * share, 255 * (1 - share)], rel=1e-5)
    by_hand = ((1 - share) * (A + B) - share * math.log(0.9 * 0.4)) / 2
    assert float(mixup.loss(PROBS.log(), target)) == pytest.approx(by_hand, rel=1e-5)


@pytest.mark.parametrize("method", [name for name, method in METHODS.items() if method.base is None])
def test_gradcheck(method):
    logits, labels = torch.randn(6, 5, dtype=torch.float64, requires_grad=True), torch.randint(5, (6,))
    target, loss = torch.rand(6, 5).double().softmax(1) if method == "mixup" else labels, loss_of(method, 5)
    if method == "weighted_ce":
        loss.double()
    if method == "bsce_gra":  # its weight is a constant
        weight = (logits.detach().softmax(1) - F.one_hot(labels, 5)).norm(dim=1) ** 4
        fixed = lambda z, y: (weight * F.cross_entropy(z, y, reduction="none")).mean()  # noqa: E731
        assert torch.allclose(*(torch.autograd.grad(f(logits, labels), logits)[0] for f in (loss, fixed)))
        loss = fixed
    assert torch.autograd.gradcheck(loss, (logits, target))


def test_maxent_multipliers():
    assert MaxEntLoss(10).multipliers[[0, 9], 0].tolist() == pytest.approx([0.3748, 0.1509], abs=1e-4)
    assert MaxEntLoss(1000, "variance").multipliers.isfinite().all()
    with pytest.raises(ValueError, match="no solution"):
        MaxEntLoss(2, "both")
    with pytest.raises(ValueError, match="made for 3 classes"):
        MaxEntLoss(3)(torch.zeros(1, 4), torch.tensor([0]))


@pytest.mark.parametrize("moments", ["variance", "both"])
def test_maxent_against_a_root_finder(moments):
    prior, k = torch.rand(10).double().softmax(0), torch.arange(10.0).double()
    logits = torch.randn(10, 10, dtype=torch.float64, requires_grad=True)
    mu, square, total = prior @ k, prior @ k**2, 0
    for p, y in zip(logits.detach().softmax(1), range(10), strict=True):
        m, variance = (mu + y) / 2, p @ k**2 - (p @ k) ** 2
        if moments == "variance":
            features, goal = k[:, None] ** 2, [(square + y**2) / 2]
            terms = [abs(p @ k**2 - square) + abs(p @ k**2 - y**2)]
        else:
            features, goal = torch.stack([k, (k - m) ** 2], 1), [m, (prior @ ((k - mu) / 2) ** 2 + (y - m) ** 2) / 2]
            terms = [abs(p @ k - mu) + abs(p @ k - y), abs(variance - square + mu**2) + variance]
        f, goal = features.numpy(), torch.stack(goal).numpy()
        found = optimize.root(lambda x, f=f, goal=goal: f.T @ math.e ** (-1 - f @ x) - goal, 0 * goal)
        total += -((1 - p[y]) ** 2) * p[y].log() + sum(a * b for a, b in zip(terms, found.x, strict=True))
    loss = MaxEntLoss(prior, moments)
    assert loss(logits, torch.arange(10)).item() == pytest.approx(float(total) / 10, rel=1e-5)
    assert torch.autograd.gradcheck(loss, (logits, torch.arange(10)))
