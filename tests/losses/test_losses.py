import pytest
import torch
from torch.nn import functional as F

from fgr_accel import metrics
from fgr_accel.losses import BrierLoss, BSCEGRALoss, DualFocalLoss, FLSD53Loss, FocalLoss, MMCEPenalty, SoftECE

LOSSES = [DualFocalLoss(5), DualFocalLoss(0.5), DualFocalLoss(0.5, rival="below"), SoftECE()]
LOSSES += [FocalLoss(0.5), FLSD53Loss(), BSCEGRALoss(1), BrierLoss(), MMCEPenalty(), MMCEPenalty(weighted=True)]


def test_dual_focal_worked_example():
    logits, label = torch.tensor([[0.2, 0.7, 0.1]]).log(), torch.tensor([0])
    assert float(DualFocalLoss(5)(logits, label)) == pytest.approx(1.5**5 * 1.609438)
    assert float(DualFocalLoss(5, rival="below")(logits, label)) == pytest.approx(0.9**5 * 1.609438)


@pytest.mark.parametrize("rival", ["largest", "below"])
def test_dual_focal_and_its_gradient_against_a_loop(rival):
    logits, labels = torch.randn(20, 4, dtype=torch.float64, requires_grad=True), torch.randint(4, (20,))
    expected = 0
    for p, y in zip(logits.softmax(1), labels, strict=True):
        others = [p[k] for k in range(4) if k != y and (rival == "largest" or p[k] < p[y])]
        expected = expected - (1 - p[y] + max(others, default=0)) ** 2.5 * p[y].log() / 20
    got = DualFocalLoss(2.5, rival=rival)(logits, labels)
    assert torch.allclose(got, expected)
    assert torch.allclose(*(torch.autograd.grad(loss, logits)[0] for loss in (got, expected)))


def test_dual_focal_is_linear_in_a_soft_target_and_cross_entropy_at_zero():
    logits, a, b = torch.randn(9, 4), torch.randint(4, (9,)), torch.randint(4, (9,))
    mixed, loss = 0.3 * F.one_hot(a, 4) + 0.7 * F.one_hot(b, 4), DualFocalLoss(3)
    assert torch.allclose(loss(logits, mixed), 0.3 * loss(logits, a) + 0.7 * loss(logits, b))
    assert torch.allclose(DualFocalLoss(0)(logits, mixed), F.cross_entropy(logits, mixed))


def test_soft_ece_worked_example():
    confidence = torch.tensor([0.9, 0.8, 0.6, 0.55], dtype=torch.float64, requires_grad=True)
    logits, labels = torch.stack([confidence, 1 - confidence], 1).log(), torch.tensor([0, 0, 1, 0])
    assert SoftECE(3)(logits, labels).item() == pytest.approx(0.057993, abs=1e-6)
    loss = SoftECE()(logits, labels)
    loss.backward()
    assert loss.item() == pytest.approx(0.047247, abs=1e-6)
    assert confidence.grad.tolist() == pytest.approx([-0.261334, -0.158185, -0.368301, -0.025506], abs=1e-6)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("size", [0, 20, 60_000])
@pytest.mark.parametrize("labels", [[0, 1], [2, 1], [-100, -100]])
def test_finite_when_saturated(loss, dtype, size, labels):
    logits = (torch.tensor([[1.0, -1, -1], [-1, 1, 0]]) * size).to(dtype).requires_grad_()
    value = loss(logits, torch.tensor(labels))
    value.backward()
    assert value.isfinite()
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize("loss", LOSSES)
def test_ignored_rows_single_logits_and_masked_classes(loss):
    logits, labels = torch.randn(8, 2), torch.tensor([0, 1, 1, 0, 1, -100, -100, -100])
    expected = loss(logits[:5], labels[:5])
    assert torch.allclose(loss(logits, labels), expected)
    assert torch.allclose(loss(logits[:, 1] - logits[:, 0], labels), expected)
    assert torch.allclose(loss(logits[:, 1:] - logits[:, :1], labels.float()[:, None]), expected)
    assert torch.allclose(loss(F.pad(logits[:5], (0, 1), value=-torch.inf), F.one_hot(labels[:5], 3)), expected)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    ("target", "message"),
    [([0, 3], "Label 3"), ([0], "N rows"), ([0.0, 1.0], "integer classes"), ([[1.0, 1, 0]] * 2, "multi-label")],
)
def test_bad_targets(loss, target, message):
    with pytest.raises(ValueError, match=message):
        loss(torch.zeros(2, 3), torch.tensor(target))


@pytest.mark.parametrize(
    ("loss", "formula"),
    [
        (FocalLoss(), lambda p, y, error: -((1 - p[y]) ** 3) * p[y].log()),
        (FLSD53Loss(), lambda p, y, error: -((1 - p[y]) ** (5 if p[y] < 0.2 else 3)) * p[y].log()),
        (BSCEGRALoss(), lambda p, y, error: -(error.norm().detach() ** 4) * p[y].log()),
        (BrierLoss(), lambda p, y, error: error @ error),
    ],
)
def test_row_losses_and_their_gradients_against_their_formulas(loss, formula):
    logits, target = torch.randn(12, 4, dtype=torch.float64, requires_grad=True), torch.rand(12, 4).double().softmax(1)
    table = torch.stack([formula(p, y, p - torch.eye(4)[y]) for p in logits.softmax(1) for y in range(4)]).view(12, 4)
    for given, weights in ((target, target), (target.argmax(1), F.one_hot(target.argmax(1), 4))):
        values = loss(logits, given), (table * weights).sum(1).mean()
        assert torch.allclose(*values)
        assert torch.allclose(*(torch.autograd.grad(value, logits, retain_graph=True)[0] for value in values))


def test_mmce_against_the_metric_and_a_double_sum():
    logits, labels = torch.randn(30, 3, dtype=torch.float64), torch.randint(3, (30,))
    assert float(MMCEPenalty()(logits, labels)) == pytest.approx(metrics.mmce(logits, labels, from_logits=True))
    c, right = logits.softmax(1).amax(1), logits.argmax(1) == labels
    v = torch.where(right, (1 - c) / right.sum(), -c / (~right).sum())
    total = sum(v[i] * v[j] * (-abs(c[i] - c[j]) / 0.4).exp() for i in range(30) for j in range(30))
    assert torch.allclose(MMCEPenalty(weighted=True)(logits, labels), total.sqrt())
    assert MMCEPenalty(weighted=True)(logits, logits.argmax(1)) == 0
