"""Every private or internal name of another library that this one relies on.

Each function does one such thing and has a test in tests/test_torch_private.py, which fails when the name or its
behaviour changes. The exception is DeepSpeed's marks, since the tests do not install it.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from fgr_accel._core.devices import float64_device

# Autograd nodes that hand on the same numbers in the same order.
_PASS_THROUGH_NODES = frozenset(
    {
        "AliasBackward0",
        "CloneBackward0",
        "ReshapeAliasBackward0",
        "SqueezeBackward0",
        "SqueezeBackward1",
        "ToCopyBackward0",
        "UnsafeViewBackward0",
        "UnsqueezeBackward0",
        "ViewBackward0",
        "_DDPSinkBackward",
    }
)
_donated_buffer_settings: list[bool] = []  # what each open `donated_buffers_off` found


def passes_values_through(node: Any) -> bool:
    """Whether an autograd node is a cast, a copy, a reshape or DDP's output node."""
    return node.name() in _PASS_THROUGH_NODES


def is_compiled_node(node: Any) -> bool:
    """Whether an autograd node stands for a whole graph of `torch.compile`."""
    return node.name() == "CompiledFunctionBackward"


def current_autograd_node() -> Any:
    """From within a tensor's hook: the node that made the tensor."""
    return torch._C._current_autograd_node()


def current_backward() -> int | None:
    """An id of the running backward pass, or None outside one."""
    task = torch._C._current_graph_task_id()
    return None if task == -1 else task


def queue_after_backward(callback: Callable[[], None]) -> None:
    """From within a backward pass: run `callback` when the pass ends, after those that are already queued."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def expected_gradient(edge: GradientEdge) -> Any:
    """The `shape`, `dtype` and `device` that a gradient must have to enter the graph at `edge`."""
    return edge.node._input_metadata[edge.output_nr]


@contextmanager
def donated_buffers_off() -> Iterator[None]:
    """Stop compiled graphs from using saved activations as scratch space, which rules out a second backward pass.

    Blocks may end in any order. The setting is restored when the last one ends.
    """
    from torch._functorch import config

    _donated_buffer_settings.append(config.donated_buffer)
    config.donated_buffer = False
    try:
        yield
    finally:
        config.donated_buffer = _donated_buffer_settings.pop()


class KeepsDtypes(nn.Module):
    """A module whose tensors follow `to(device)`, but are not rounded by `half()` or `to(dtype)`.

    Its float64 tensors go to the CPU in place of a device that has no float64.
    """

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move(tensor: Tensor) -> Tensor:
            if tensor.dtype == torch.float64:
                target = fn(tensor.new_empty(0, dtype=torch.float32)).device
                if float64_device(target) != target:
                    return tensor.cpu()
            return tensor.to(fn(tensor).device)

        return super()._apply(move, recurse)


def write_count(tensor: Tensor) -> int:
    """A number that grows whenever the tensor, or this process's shard of it, is changed in place."""
    return tensor._version + local_shard(tensor)._version


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "_local_tensor")


def local_shard(tensor: Tensor) -> Tensor:
    """The part of a tensor that this process holds. Writing to it changes the tensor."""
    return getattr(tensor, "_local_tensor", tensor)


def add_each_(targets: list[Tensor], tensors: list[Tensor]) -> None:
    """Add each of `tensors` to its target, in a few kernels however many there are."""
    torch._foreach_add_(targets, tensors)


def multiply_each_(targets: list[Tensor], factor: Tensor) -> None:
    """Multiply each of `targets` by a tensor of no dimensions, in a few kernels on each device."""
    for device in {target.device for target in targets}:
        torch._foreach_mul_([target for target in targets if target.device == device], factor.to(device))


def divide_each(tensors: list[Tensor], divisor: Tensor) -> list[Tensor]:
    """New tensors, each divided by a tensor of no dimensions. On one device that takes a few kernels."""
    if len({tensor.device for tensor in tensors}) != 1:
        return [tensor / divisor.to(tensor.device) for tensor in tensors]
    return list(torch._foreach_div(tensors, divisor.to(tensors[0].device)))


def uncompiled(module: Any) -> Any:
    """The module that `torch.compile` wrapped, or else `module` itself."""
    return getattr(module, "_modules", {}).get("_orig_mod", module)


def is_data_parallel_replica(module: nn.Module) -> bool:
    return getattr(module, "_is_replica", False)


def running_ddp_module() -> nn.Module | None:
    """The DDP wrapper whose forward pass is running."""
    return nn.parallel.DistributedDataParallel._get_active_ddp_module()


def is_fsdp2_module(module: nn.Module) -> bool:
    return hasattr(module, "_get_fsdp_state")


def fsdp2_parameters(model: Any) -> dict[tuple[nn.Module, str], Any]:
    """FSDP2's sharded parameters, by module and name. During a pass the modules hold whole stand-ins for them."""
    found = {}
    for module in filter(is_fsdp2_module, model.modules()):
        state = module._get_fsdp_state()
        for group in filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]):
            for parameter in group.fsdp_params:
                found[parameter._module_info.module, parameter._module_info.param_name] = parameter.sharded_param
    return found


def is_fsdp1_parameter(parameter: Tensor) -> bool:
    return getattr(parameter, "_is_fsdp_flattened", False) or getattr(parameter, "_fsdp_flattened", False)


def is_deepspeed_parameter(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping")


def accelerate_engine() -> str | None:
    """Accelerate's distributed type, such as "DEEPSPEED", if it is set up. This neither imports it nor sets it up."""
    module = sys.modules.get("accelerate.state")
    engine = None if module is None else module.AcceleratorState._shared_state.get("distributed_type")
    return None if engine is None else engine.value


def trainer_loss_share(trainer: Any, items_in_batch: Any) -> float:
    """What `compute_loss` must multiply a mean by. `training_step` divides for accumulation only in some cases."""
    scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
    if scaled is None:
        counts_items = trainer.model_accepts_loss_kwargs and items_in_batch is not None
        scaled = counts_items or trainer.compute_loss_func is not None
    return 1 / trainer.current_gradient_accumulation_steps if scaled else 1.0
