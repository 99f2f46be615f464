"""The simulated device computes what the CPU does, and catches each fault that it is there to catch."""

import copy
import threading

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration

from tests.device.simulated import DEVICE, no_waits, record_waits, with_float64
from tests.training import reference as ref


@pytest.mark.parametrize("name", ["resnet", "vit"])
def test_training_gives_the_cpus_weights_and_never_waits(name):
    weights = []
    for device in ("cpu", DEVICE):
        model = copy.deepcopy(ref.make_model(name, torch.float32).to(device))
        images, labels = ref.make_images(dtype=torch.float32).to(device), (torch.arange(16) % 5).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        with no_waits():
            for _ in range(2):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(images), labels).backward()
                optimizer.step()
        weights.append(torch.nn.utils.parameters_to_vector(model.parameters()).detach())
    assert weights[1].device == torch.device(DEVICE)
    torch.testing.assert_close(weights[1].cpu(), weights[0])


def test_a_view_shares_memory_and_a_copy_does_not():
    host = torch.zeros(2, 2)
    values = host.to(DEVICE)
    copied = copy.deepcopy(values)
    values.T[0].add_(1)
    assert values.tolist() == [[1, 0], [1, 0]]
    assert host.tolist() == copied.tolist() == [[0, 0], [0, 0]]


def test_the_backward_pass_runs_on_a_thread_of_the_device():
    values, threads = torch.ones(2, device=DEVICE, requires_grad=True), []
    values.register_hook(lambda _: threads.append(threading.get_ident()))
    values.square().sum().backward()
    assert threads[0] != threading.get_ident()


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.ones(4),
        lambda x: torch.ones(4) @ x,
        lambda x: torch.cat([x, torch.ones(4)]),
        lambda x: torch.tensor(0.0).add_(x.sum()),
        lambda x: torch.ones(4)[x > 0],
        lambda x: x.gather(0, torch.arange(2)),
        lambda x: torch.rand(4, device=x.device, generator=torch.Generator()),
        lambda x: x.numpy(),
    ],
)
def test_mixed_devices_are_refused(fault):
    with pytest.raises((RuntimeError, TypeError), match=r"one device|generator of the CPU|to numpy"):
        fault(torch.ones(4, device=DEVICE))


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: torch.ones(4).to(x),
        lambda x: torch.tensor([1.0], device=x.device),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x.nonzero(),
        lambda x: x.unique(),
        lambda x: x.long().bincount(),
        lambda x: x.diag().inverse(),
    ],
)
def test_a_wait_is_caught_and_named_by_its_line(fault):
    values = torch.ones(4, device=DEVICE)
    with pytest.raises(AssertionError, match=f"test_simulated.py:{fault.__code__.co_firstlineno}: "), no_waits():
        fault(values)


def test_a_wait_in_the_backward_pass_is_caught():
    values = torch.ones(2, device=DEVICE, requires_grad=True)
    values.register_hook(lambda gradient: gradient * gradient.sum().item())
    with record_waits() as waits:
        values.sum().backward()
    assert len(waits) == 1


def test_mixed_devices_in_a_hook_are_refused():
    values = torch.ones(2, device=DEVICE, requires_grad=True)
    values.register_hook(lambda gradient: gradient * torch.ones(2))
    with pytest.raises(RuntimeError, match="one device"):
        values.sum().backward()


def test_what_cuda_does_without_waiting_is_allowed():
    values = torch.ones(4, device=DEVICE)
    with no_waits():
        result = (values * torch.tensor(2.0))[torch.arange(2).to(DEVICE, non_blocking=True)]
    assert result.tolist() == [2, 2]


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.double(),
        lambda x: x.sum(dtype=torch.float64),
        lambda x: torch.zeros(1, dtype=torch.float64, device=x.device),
        lambda x: torch.zeros(1, dtype=torch.float64).to(x.device),
    ],
)
def test_float64_is_refused_unless_it_is_switched_on(fault):
    values = torch.ones(4, device=DEVICE)
    with pytest.raises(TypeError, match="no float64"):
        fault(values)
    with with_float64():
        assert fault(values).dtype == torch.float64


def test_accelerate_trains_on_it_from_a_pinned_loader(monkeypatch, tmp_path):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", DEVICE)
    monkeypatch.delenv("ACCELERATE_USE_CPU", raising=False)
    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(non_blocking=True))
    model, loader = torch.nn.Linear(3, 1), torch.utils.data.DataLoader(torch.ones(8, 3), 2, pin_memory=True)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    with no_waits():
        for batch in loader:
            accelerator.backward(model(batch).sum())
            accelerator.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
    assert batch.device == model.weight.grad.device == torch.device(DEVICE)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    assert torch.equal(torch.load(tmp_path / "weights.pt")["weight"], model.weight)
