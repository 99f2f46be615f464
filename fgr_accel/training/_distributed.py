"""What differs between one process, DDP and FSDP2."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed as dist, nn
from torch.nn.parallel import DistributedDataParallel

from fgr_accel._core import torch_private
from fgr_accel._core.devices import at_least_float32
from fgr_accel._core.torch_private import is_sharded, local_shard

Total = Callable[[Tensor], Tensor]  # from each tensor's values [P, ...] to their sum over tensors and shards
_USE_INSTEAD = "Use DDP, or FSDP2 (fsdp_version: 2)."


def process_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def process_index() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def refuse_unsupported(model: nn.Module) -> None:
    """These engines keep the gradients where the projection would miss them."""
    parameters, engine = list(model.parameters()), torch_private.accelerate_engine()
    if engine == "DEEPSPEED" or any(map(torch_private.is_deepspeed_parameter, parameters)):
        raise ValueError(f"GradientRectifier does not support DeepSpeed. {_USE_INSTEAD}")
    if engine in ("MEGATRON_LM", "XLA"):
        raise ValueError(f"GradientRectifier does not support Accelerate's {engine} engine. {_USE_INSTEAD}")
    wrapped = any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules())
    if wrapped or any(map(torch_private.is_fsdp1_parameter, parameters)):
        raise ValueError(f"GradientRectifier does not support the first version of FSDP. {_USE_INSTEAD}")
    managed = torch_private.fsdp2_parameters(model)
    for parameter in managed.values() or filter(is_sharded, parameters):
        if not managed or not _is_data_parallel(parameter):
            raise ValueError(f"GradientRectifier does not support tensor or pipeline parallelism. {_USE_INSTEAD}")


def _is_data_parallel(parameter: Any) -> bool:
    mesh = parameter.device_mesh
    sharded_once = all(placement.is_replicate() for placement in parameter.placements[:-1])
    return sharded_once and mesh.size() == process_count() and "tp" not in (mesh.mesh_dim_names or ())


def defers_reduction(wrapper: nn.Module) -> bool:
    """From within a forward pass: whether it runs under DDP's `no_sync`. `wrapper` may or may not be DDP's."""
    for module in map(torch_private.uncompiled, (torch_private.running_ddp_module(), wrapper)):
        if isinstance(module, DistributedDataParallel):
            return not module.require_backward_grad_sync
    return False


def sum_each_over_processes(tensors: list[Tensor]) -> list[Tensor]:
    """The sum of each tensor over the processes, in one all-reduce."""
    if process_count() == 1:
        return tensors
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(flat)
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def sum_over_processes(
    parameters: Sequence[Tensor], stacks: Sequence[Tensor | None], count: int
) -> list[Tensor | None]:
    """The sums of `stacks` [count, *shape] of whole gradients, in one all-reduce, as the parameters are sharded."""
    if process_count() == 1 and not any(map(is_sharded, parameters)):
        return list(stacks)
    pairs = list(zip(parameters, stacks, strict=True))
    example = at_least_float32(next((stack for stack in stacks if stack is not None), local_shard(parameters[0])))
    sums = sum_each_over_processes(
        [example.new_zeros(count, *p.shape) if stack is None else stack for p, stack in pairs]
    )
    # A parameter that no loss reaches keeps `.grad = None`, so that the optimizer still skips it.
    return [
        None if stack is None and p.grad is None else _shard(whole, p)
        for (p, stack), whole in zip(pairs, sums, strict=True)
    ]


def _shard(stack: Tensor, parameter: Any) -> Tensor:
    if not is_sharded(parameter):
        return stack
    axis, mesh = parameter.placements[-1].dim, parameter.device_mesh
    length, rows = parameter.shape[axis], -(-parameter.shape[axis] // mesh.size(mesh.ndim - 1))
    start = min(rows * mesh.get_local_rank(mesh.ndim - 1), length)
    return stack.narrow(axis + 1, start, local_shard(parameter).shape[axis]).to(local_shard(parameter).device)


def total_over_shards(parameters: Sequence[Any]) -> Total | None:
    """None where every process holds the whole of every gradient."""
    if not any(map(is_sharded, parameters)):
        return None
    mesh = next(filter(is_sharded, parameters)).device_mesh
    shards = mesh.size(mesh.ndim - 1)

    def total(parts: Tensor) -> Tensor:
        shares = torch.stack(
            [part if is_sharded(p) else part / shards for p, part in zip(parameters, parts, strict=True)]
        )
        sums = shares.sum(0).to(mesh.device_type)
        dist.all_reduce(sums, group=mesh.get_group(mesh.ndim - 1))
        return sums.to(parts.device)

    return total


def fill_gradients(
    parameters: Sequence[Tensor], stacks: Sequence[Tensor | None], count: int
) -> tuple[list[Tensor], list[Tensor]]:
    """The parameters that have a main or a constraint gradient, and the latter. The other is filled with zeros."""
    owners, filled = [], []
    for parameter, stack in zip(parameters, stacks, strict=True):
        if parameter.grad is None:
            if stack is None:
                continue
            parameter.grad = torch.zeros_like(parameter)
        owners.append(parameter)
        gradient = local_shard(parameter.grad)
        filled.append(at_least_float32(gradient.new_zeros(count, *gradient.shape)) if stack is None else stack)
    return owners, filled
