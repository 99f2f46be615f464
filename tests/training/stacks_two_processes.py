"""DDP in each host, and FSDP2 on gloo, against one process."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from fgr_accel.losses import SoftECE
from fgr_accel.training import PCGrad
from tests.training import stacks
from tests.training.reference import relative_error


def plain_loop(accumulation=2, wrap=lambda model: model, attach_first=True, sync_always=False, bypass=False, **options):
    model = stacks.make_model()
    criterion = stacks.attach(model, **options) if attach_first else None
    wrap(model)
    criterion = criterion or stacks.attach(model, **options)
    optimizer = torch.optim.SGD(model.parameters(), stacks.LR)
    for (images, labels), last in stacks.batches(accumulation):
        if hasattr(model, "set_requires_gradient_sync"):
            model.set_requires_gradient_sync(last or sync_always)  # as Accelerate's accumulate() does
        ((stacks.main_loss if bypass else criterion)(model(images).logits, labels) / accumulation).backward()
        if last:
            torch.nn.utils.clip_grad_norm_(model.parameters(), stacks.CLIP)
            optimizer.step()
            optimizer.zero_grad()
    assert criterion.stats()["steps"] == 2
    return stacks.change(model)


def shard(model, head_apart=False, shape=(2,), **options):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
    inner = getattr(model, "model", model)
    blocks = [module for module in inner.modules() if type(module).__name__ == "ViTLayer"]
    for module in [*blocks, *[inner.classifier] * head_apart, model]:
        fully_shard(module, mesh=mesh, **options)


variants = [{"constraint": [SoftECE(), torch.nn.CrossEntropyLoss()]}, {"rule": PCGrad()}, {"refresh": 2}, {"rho": 0.85}]


def in_one_process():
    return {scope: stacks.by_hand(2, scope) for scope in ("head", "all")}, [
        plain_loop(**options) for options in variants
    ]


def compare(expectations):
    alone, others = expectations

    def check(got, expected=alone["head"]):
        assert (got - expected).abs().max() < 1e-6

    for scope, expected in alone.items():
        check(stacks.with_timm(2, wrap=lambda task: task.prepare_distributed(), scope=scope), expected)
        check(stacks.with_accelerate(2, scope=scope), expected)

    sent, all_reduce = [], torch.distributed.all_reduce
    torch.distributed.all_reduce = lambda tensor, **options: (
        sent.append(tensor.numel()) or all_reduce(tensor, **options)
    )
    stacks.with_accelerate(4)
    torch.distributed.all_reduce = all_reduce
    assert sent == ([30] * 4 + [5 * 16 + 5]) * 2, sent  # the bins for each batch, and the head once a step

    check(plain_loop(wrap=shard))
    check(plain_loop(wrap=shard, sync_always=True))
    check(plain_loop(wrap=lambda model: shard(model, head_apart=True), attach_first=False))
    check(plain_loop(wrap=lambda model: shard(model, shape=(2, 1))))
    check(plain_loop(wrap=lambda model: shard(model, reshard_after_forward=True)))
    check(stacks.with_timm(2, wrap=lambda task: shard(task.get_trainable_module())))
    for options, expected in zip(variants, others, strict=True):
        check(plain_loop(wrap=shard, **options), expected)
    halved = plain_loop(wrap=lambda model: shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)))
    assert relative_error(halved, alone["head"]) < 0.15
    with pytest.raises(ValueError, match="training without FGR"):
        plain_loop(wrap=shard, bypass=True)
    for attach_first in (True, False):
        with pytest.raises(ValueError, match="Under FSDP2 the scope must be one linear layer"):
            plain_loop(wrap=shard, attach_first=attach_first, scope="all")

    for scope, expected in alone.items():
        check(stacks.with_trainer(2, scope=scope), expected)
