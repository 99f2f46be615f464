"""What differs between one process, DDP and FSDP2. Tests pin the private attributes that this reads."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed as dist, nn
from torch.nn.parallel import DistributedDataParallel

from fgr_accel.training._projection import Total, wide

_USE_INSTEAD = "Use DDP, or FSDP2 (fsdp_version: 2)."


def process_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def process_index() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "_local_tensor")


def local(tensor: Any) -> Tensor:
    """The part of a tensor that this process holds."""
    return getattr(tensor, "_local_tensor", tensor)


def version(tensor: Tensor) -> int:
    return tensor._version + local(tensor)._version


def sharded_parameters(model: nn.Module) -> dict[tuple[nn.Module, str], Any]:
    """FSDP2's parameters by module and name. During a pass, the modules hold whole stand-ins for them."""
    states = [module._get_fsdp_state() for module in model.modules() if hasattr(module, "_get_fsdp_state")]  # type: ignore[operator]
    groups = [g for s in states for g in getattr(s, "_fsdp_param_groups", None) or [s._fsdp_param_group] if g]
    return {(p._module_info.module, p._module_info.param_name): p.sharded_param for g in groups for p in g.fsdp_params}


def refuse_unsupported(model: nn.Module) -> None:
    """These engines keep the gradients where the projection would miss them."""
    parameters = list(model.parameters())
    shared = getattr(getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None), "_shared_state", {})
    engine = str(getattr(shared.get("distributed_type"), "value", ""))
    if engine == "DEEPSPEED" or any(hasattr(p, "ds_id") or hasattr(p, "_hp_mapping") for p in parameters):
        raise ValueError(f"GradientRectifier does not support DeepSpeed. {_USE_INSTEAD}")
    if engine in ("MEGATRON_LM", "XLA"):
        raise ValueError(f"GradientRectifier does not support Accelerate's {engine} engine. {_USE_INSTEAD}")
    flat = any(getattr(p, "_is_fsdp_flattened", False) or getattr(p, "_fsdp_flattened", False) for p in parameters)
    if flat or any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        raise ValueError(f"GradientRectifier does not support the first version of FSDP. {_USE_INSTEAD}")
    managed = sharded_parameters(model)
    for parameter in managed.values() or filter(is_sharded, parameters):
        mesh = parameter.device_mesh  # type: ignore[union-attr]
        data_parallel = all(place.is_replicate() for place in parameter.placements[:-1])  # type: ignore[union-attr]
        if not managed or not data_parallel or mesh.size() != process_count() or "tp" in (mesh.mesh_dim_names or ()):
            raise ValueError(f"GradientRectifier does not support tensor or pipeline parallelism. {_USE_INSTEAD}")


def defers_reduction(*modules: Any) -> bool:
    """From within a forward pass: whether it runs under DDP's `no_sync`. `modules` may be the wrapper."""
    for module in (DistributedDataParallel._get_active_ddp_module(), *modules):
        module = getattr(module, "_modules", {}).get("_orig_mod", module)
        if isinstance(module, DistributedDataParallel):
            return not module.require_backward_grad_sync
    return False


def sum_over_processes(
    parameters: Sequence[Tensor], stacks: Sequence[Tensor | None], count: int
) -> list[Tensor | None]:
    """The sums of `stacks` [count, *shape] of whole gradients, in one all-reduce, as the parameters are sharded."""
    if process_count() == 1 and not any(map(is_sharded, parameters)):
        return list(stacks)
    pairs = list(zip(parameters, stacks, strict=True))
    model = wide(next((stack for stack in stacks if stack is not None), local(parameters[0])))
    flat = torch.cat([model.new_zeros(count * p.numel()) if stack is None else stack.reshape(-1) for p, stack in pairs])
    dist.all_reduce(flat)
    sums = flat.split([count * parameter.numel() for parameter in parameters])
    # A parameter that no loss reaches keeps `.grad = None`, so that the optimizer still skips it.
    return [
        None if stack is None and p.grad is None else _shard(whole.view(count, *p.shape), p)
        for (p, stack), whole in zip(pairs, sums, strict=True)
    ]


def _shard(stack: Tensor, parameter: Any) -> Tensor:
    if not is_sharded(parameter):
        return stack
    axis, mesh = parameter.placements[-1].dim, parameter.device_mesh
    length, rows = parameter.shape[axis], -(-parameter.shape[axis] // mesh.size(mesh.ndim - 1))
    start = min(rows * mesh.get_local_rank(mesh.ndim - 1), length)
    return stack.narrow(axis + 1, start, local(parameter).shape[axis]).to(local(parameter).device)


def total_over_shards(parameters: Sequence[Any]) -> Total | None:
    """None where every process holds the whole of every gradient."""
    if not any(map(is_sharded, parameters)):
        return None
    mesh = next(filter(is_sharded, parameters)).device_mesh
    shards = mesh.size(mesh.ndim - 1)

    def total(parts: Tensor) -> Tensor:
        own = torch.stack([part if is_sharded(p) else part / shards for p, part in zip(parameters, parts, strict=True)])
        sums = own.sum(0).to(mesh.device_type)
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
        own = local(parameter.grad)
        filled.append(wide(own.new_zeros(count, *own.shape)) if stack is None else stack)
    return owners, filled
