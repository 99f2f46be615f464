"""Many gradients as one flat vector, so that the number of kernels does not grow with the number of parameters."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fgr_accel._core import torch_private


class Layout:
    """Lists each tensor's values in their order in memory, so that a channels-last weight needs no copy of its own."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.sizes = [tensor.numel() for tensor in tensors]
        self._device = tensors[0].device
        self._shapes = [tensor.shape for tensor in tensors]
        self._orders = [sorted(range(tensor.ndim), key=tensor.stride, reverse=True) for tensor in tensors]

    def flatten(self, tensors: Sequence[Tensor]) -> Tensor:
        """A new tensor [D] from tensors of this layout, or [M, D] from stacks [M, ...] of them."""
        parts = []
        for tensor, order, size in zip(tensors, self._orders, self.sizes, strict=True):
            lead = tensor.ndim - len(order)
            in_order = tensor.permute([*range(lead), *(lead + axis for axis in order)])
            parts.append(in_order.reshape(*tensor.shape[:lead], size).to(self._device))
        return torch.cat(parts, dim=-1)

    def unflatten(self, flat: Tensor) -> list[Tensor]:
        """The inverse of `flatten`, as views of `flat`."""
        lead, tensors = flat.ndim - 1, []
        for part, shape, order in zip(flat.split(self.sizes, dim=-1), self._shapes, self._orders, strict=True):
            in_order = part.view((*flat.shape[:lead], *(shape[axis] for axis in order)))
            tensors.append(in_order.permute([*range(lead), *(lead + order.index(axis) for axis in range(len(order)))]))
        return tensors

    def add_(self, targets: Sequence[Tensor], flat: Tensor) -> None:
        """Add the parts of `flat` [D] to `targets`."""
        parts = [part.to(target.device) for part, target in zip(self.unflatten(flat), targets, strict=True)]
        torch_private.add_each_(list(targets), parts)
