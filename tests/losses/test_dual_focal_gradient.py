"""The closed-form gradient of the dual focal loss, against autograd on the plain formula."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from fgr_accel.losses import DualFocalLoss
from fgr_accel.losses._per_sample import RowLoss


@pytest.mark.parametrize("gamma", [1, 1.5, 2, 5])
@pytest.mark.parametrize("scale", [0.1, 3, 40])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 2e-5)])
def test_values_and_gradients_equal_the_formula(gamma, scale, dtype, tolerance):
    logits, labels = scale * torch.randn(40, 6, dtype=dtype), torch.randint(1, 6, (40,))
    logits[:10, 0], labels[5:15] = -torch.inf, -100
    logits.requires_grad_()
    loss = DualFocalLoss(gamma)
    got, expected = loss(logits, labels), RowLoss.forward(loss, logits, labels)
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)
    got /= 3  # in place, as loops that accumulate gradients do
    (wanted,) = torch.autograd.grad(expected / 3, logits)
    for _ in range(2):
        (gradient,) = torch.autograd.grad(got, logits, retain_graph=True)
        torch.testing.assert_close(gradient, wanted, rtol=tolerance, atol=tolerance)


def test_second_derivatives_transforms_and_autocast():
    logits, labels = torch.randn(5, 4, dtype=torch.float64, requires_grad=True), torch.randint(4, (5,))
    loss = DualFocalLoss()
    assert torch.autograd.gradcheck(loss, (logits, labels), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(loss, (logits, labels))
    assert torch.allclose(torch.func.grad(loss)(logits, labels), torch.autograd.grad(loss(logits, labels), logits)[0])
    with torch.autocast("cpu", torch.bfloat16):
        mixed = loss(logits.bfloat16(), labels)
    assert torch.equal(mixed, loss(logits.bfloat16().float(), labels))


def operations(loss):
    class Counter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += not function.is_view
            return function(*args, **(kwargs or {}))

    logits, labels = torch.randn(8, 5, requires_grad=True), torch.randint(5, (8,))
    with Counter() as counter:
        loss(logits, labels).backward()
    return counter.count


def test_it_takes_at_most_twenty_operations_more_than_cross_entropy():
    assert operations(DualFocalLoss()) - operations(F.cross_entropy) <= 20
