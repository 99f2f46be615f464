"""The rectifier, its views and the losses on the simulated device."""

import contextlib

import pytest
import torch

from fgr_accel import DCTLowPass, GradientRectifier, RandomPerturbation, losses
from fgr_accel.data import CORRUPTIONS, corrupt
from fgr_accel.training import CAGrad, PCGrad, WeightedSum
from tests.device.simulated import DEVICE, no_waits, record_waits
from tests.training import reference as ref

DOMAINS = torch.arange(16) % 2
CASES = {
    "head": {},
    "all": {"scope": "all"},
    "random perturbation": {"view": RandomPerturbation},
    "head, accumulated": {"batches": 2},
    "all, accumulated": {"scope": "all", "batches": 2},
    "refresh": {"scope": "all", "refresh": 2},
    "two constraints": {"constraint": [losses.SoftECE(), torch.nn.CrossEntropyLoss()]},
    "domains": {"num_domains": 2},
    "domains on the CPU, own constraint": {"num_domains": 2, "constraint": ref.soft_ece, "move_domains": False},
    "weighted sum": {"rule": WeightedSum()},
    "PCGrad": {"rule": PCGrad()},
    "CAGrad": {"rule": CAGrad()},
}


def train(device, view=DCTLowPass, batches=1, move_domains=True, **options):
    """The gradients of three steps, of which only the first may wait, and the rectifier's statistics."""
    model = ref.make_model(dtype=torch.float32)
    images = [ref.make_images(seed=seed, dtype=torch.float32) for seed in range(batches)]
    data = [(batch.to(device), ref.conflicting_targets(model(batch).detach()).to(device)) for batch in images]
    domains = {"domains": DOMAINS.to(device if move_domains else "cpu")} if "num_domains" in options else {}
    criterion = GradientRectifier(model.to(device), view(mean=ref.MEAN, std=ref.STD), rho=0.3, **options)
    optimizer, gradients = torch.optim.SGD(model.parameters(), 1e-3), []
    for step in range(3):
        with no_waits() if step else contextlib.nullcontext():
            optimizer.zero_grad()
            for batch, target in data:
                (criterion(model(batch), target, **domains) / batches).backward()
            gradients.append(ref.flat_gradient(model.parameters()))
            optimizer.step()
    return torch.stack(gradients).cpu(), criterion.stats()


@pytest.mark.parametrize("case", CASES)
def test_the_rectifier_gives_the_cpus_gradients_without_waiting(case):
    (expected, expected_stats), (gradients, stats) = (train(device, **CASES[case]) for device in ("cpu", DEVICE))
    assert ref.relative_error(gradients, expected) < 1e-4
    assert stats == pytest.approx(expected_stats, abs=1e-4)
    assert min(stats["conflict_rate"], stats["filtered_rows"]) > 0


@pytest.mark.usefixtures("each_kind_of_device")
def test_several_constraints_are_solved_in_either_precision():
    (expected, _), (gradients, _) = (train(device, **CASES["domains"]) for device in ("cpu", DEVICE))
    assert ref.relative_error(gradients, expected) < 1e-4


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("view", [DCTLowPass, RandomPerturbation])
def test_an_augmentation_is_the_cpus_and_waits_only_to_check_its_first_batch(view, channels):
    images, results = torch.rand(96, channels, 20, 17), []  # enough rows to draw every kind
    for batch in (images, images.to(DEVICE)):
        transform = view()
        with pytest.raises(ValueError, match="would be clamped"):
            transform(255 * batch)
        transform(batch[:1])
        torch.manual_seed(0)
        with no_waits():
            results.append(transform(batch))
    assert results[1].device == torch.device(DEVICE)
    assert (results[1].cpu() - results[0]).abs().mean() < 1e-4 < (results[0] - images).abs().mean()


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_a_corruption_is_the_cpus(name):
    images = torch.rand(2, 3, 32, 32)
    corrupted = corrupt(images.to(DEVICE), name, 3)
    assert corrupted.device == torch.device(DEVICE)
    assert (corrupted.cpu() - corrupt(images, name, 3)).abs().mean() < 1e-4


def call(loss, logits, target, domains):
    if isinstance(loss, losses.DeepCORAL):
        return loss(logits, domains)
    return loss(logits, target, domains) if isinstance(loss, losses.CLOvE | losses.IRMv1) else loss(logits, target)


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("name", losses.__all__)
def test_a_loss_and_its_gradient_are_the_cpus_without_waiting(name, soft):
    loss = losses.MaxEntLoss(5) if name == "MaxEntLoss" else getattr(losses, name)()
    logits, target, results = torch.randn(16, 5), torch.rand(16, 5).softmax(1) if soft else torch.arange(16) % 5, []
    for device in ("cpu", DEVICE):
        inputs = logits.to(device).detach().requires_grad_(), target.to(device), DOMAINS
        call(loss, *inputs)
        with no_waits():
            value = call(loss, *inputs)
            results.append((value, *torch.autograd.grad(value, inputs[0])))
    torch.testing.assert_close(results[1], results[0], check_device=False)


@pytest.mark.parametrize("loss", [losses.CLOvE(), losses.IRMv1(), losses.DeepCORAL()])
def test_a_penalty_waits_once_to_read_domains_that_are_on_the_device(loss):
    inputs = torch.randn(16, 5), torch.arange(16) % 5, DOMAINS
    moved = [tensor.to(DEVICE) for tensor in inputs]
    with record_waits() as waits:
        value = call(loss, *moved)
    assert len(waits) == 1
    torch.testing.assert_close(value.cpu(), call(loss, *inputs))
