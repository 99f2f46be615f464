"""Pins each private name in `_core/torch_private.py`, so that a release of torch that changes one fails here."""

import ast

import pytest
import torch
from torch import distributed as dist, nn

from fgr_accel._core import torch_private as private
from tests.helpers import ROOT


@pytest.fixture(scope="module")
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_no_other_file_uses_a_private_name_of_torch():
    torch_names = {"_version", "_modules", "_buffers", "_apply", "_orig_mod", "_local_tensor"}
    found = []
    for path in set((ROOT / "fgr_accel").rglob("*.py")) - {ROOT / "fgr_accel" / "_core" / "torch_private.py"}:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.startswith("__"):
                if node.attr in torch_names or ast.unparse(node).startswith(("torch.", "nn.", "timm.")):
                    found.append(f"{path.name}: {ast.unparse(node)}")
            elif isinstance(node, ast.ImportFrom) and not node.module.startswith(("fgr_accel", "__future__")):
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
                found += [f"{path.name}: {name}" for name in names if name.startswith("_")]
    assert found == []


def test_nodes_that_pass_values_through():
    x = torch.ones(1, 4, requires_grad=True) * 2
    same = [x.clone(), x.double(), x.view(4), x.reshape(2, 2), x.squeeze(), x.squeeze(0), x[None], x[...]]
    assert all(private.passes_values_through(tensor.grad_fn) for tensor in same)
    assert not private.passes_values_through(x.grad_fn)


def test_the_running_backward_pass():
    y, events = torch.ones(2, 3, requires_grad=True) * 2, []

    def hook(_):
        events.append((private.current_autograd_node() is y.grad_fn, private.current_backward() is not None))
        private.queue_after_backward(lambda: events.append("end"))

    y.register_hook(hook)
    y.sum().backward()
    assert events == [(True, True), "end"]
    assert private.current_backward() is None
    expected = private.expected_gradient(torch.autograd.graph.get_gradient_edge(y))
    assert (list(expected.shape), expected.dtype, expected.device) == ([2, 3], y.dtype, y.device)


def test_donated_buffers_come_back_when_the_last_block_ends():
    from torch._functorch import config

    with config.patch(donated_buffer=True):
        first, second = private.donated_buffers_off(), private.donated_buffers_off()
        first.__enter__(), second.__enter__()
        first.__exit__(None, None, None)
        assert config.donated_buffer is False
        second.__exit__(None, None, None)
        assert config.donated_buffer is True


def test_writes_views_and_lists_of_tensors():
    a, b = torch.ones(2), torch.ones(3)
    before = private.write_count(a)
    private.add_each_([a, b], [a.clone(), 2 * b])
    private.multiply_each_([a, b], torch.tensor(3.0))
    assert [part.tolist() for part in private.divide_each([a, b], torch.tensor(2.0))] == [[3, 3], [4.5] * 3]
    assert private.write_count(a) > before
    assert (private.is_view(a[:1]), private.is_view(a)) == (True, False)


def test_compiled_modules_and_replicas():
    model = nn.Linear(2, 2)
    compiled = torch.compile(model, backend="aot_eager")
    assert private.uncompiled(compiled) is private.uncompiled(model) is model
    assert private.is_compiled_node(compiled(torch.ones(1, 2)).grad_fn)
    assert private.is_data_parallel_replica(model._replicate_for_data_parallel())
    assert not private.is_data_parallel_replica(model)


def test_ddp(process_group):
    model, seen = nn.Linear(2, 2), []
    model.register_forward_pre_hook(lambda *_: seen.append(private.running_ddp_module()))
    wrapper = nn.parallel.DistributedDataParallel(model, static_graph=True)
    assert private.passes_values_through(wrapper(torch.ones(1, 2)).grad_fn)
    assert seen == [wrapper]


def test_fsdp(process_group):
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    model = fully_shard(nn.Linear(2, 3), mesh=dist.init_device_mesh("cpu", (1,)))
    weight = private.fsdp2_parameters(model)[model, "weight"]
    assert weight is model.weight
    assert private.is_fsdp2_module(model)
    assert private.is_sharded(weight)
    assert torch.equal(private.local_shard(weight), weight.to_local())
    old = FullyShardedDataParallel(nn.Linear(2, 3), device_id=torch.device("cpu"), use_orig_params=True)
    assert all(map(private.is_fsdp1_parameter, old.parameters()))


def test_accelerate():
    import accelerate

    assert private.accelerate_engine() is None
    accelerate.Accelerator(cpu=True)
    assert private.accelerate_engine() in ("NO", "MULTI_CPU")


def test_a_module_that_keeps_its_dtypes():
    module = private.KeepsDtypes()
    module.register_buffer("value", torch.ones(2, dtype=torch.float64))
    assert (module.half().value.dtype, module.to("meta").value.is_meta) == (torch.float64, True)


def test_the_trainers_share_of_a_loss(tmp_path):
    from tests.training import stacks

    trainer = stacks.make_trainer(tmp_path, accumulation=2)
    trainer.current_gradient_accumulation_steps = 2
    trainer.compute_loss = lambda *_, num_items_in_batch: (
        torch.ones((), requires_grad=True) * private.trainer_loss_share(trainer, num_items_in_batch)
    )
    for items in (None, 16):
        assert trainer.training_step(trainer.model, {"labels": stacks.LABELS}, items) == 0.5
