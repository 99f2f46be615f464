"""What differs between devices: which precisions they have, and how values reach them."""

import numpy as np
import torch
from torch import Tensor

# Apple's MPS has no float64, and neither have many XPUs and NPUs.
_TYPES_WITH_FLOAT64 = frozenset({"cpu", "cuda", "meta"})


def widest_float(device: torch.device) -> torch.dtype:
    """float64, or float32 on a device that may lack it."""
    return torch.float64 if device.type in _TYPES_WITH_FLOAT64 else torch.float32


def float64_device(device: torch.device) -> torch.device:
    """Where to compute in float64: on `device` if it has that, and otherwise on the CPU."""
    return device if device.type in _TYPES_WITH_FLOAT64 else torch.device("cpu")


def to_device(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`tensor.to(device, dtype)`, without waiting for the device where that is safe.

    It is not safe on the way to the CPU. Nor is it on MPS, which may read the source after it has been freed (pytorch
    issues 139550 and 189690).
    """
    return tensor.to(device, dtype, non_blocking=device.type not in ("cpu", "mps"))


def send(values: np.ndarray, device: torch.device) -> Tensor:
    """`values` as a float32 tensor on `device`, copied by `to_device`."""
    return to_device(torch.from_numpy(np.ascontiguousarray(values, dtype=np.float32)), device)


def beside(value: Tensor, scores: Tensor) -> Tensor:
    """A fitted value on the device and in the dtype of `scores`. A copy to the device does not wait for it."""
    return to_device(value, scores.device, scores.dtype)


def widened(scores: Tensor) -> Tensor:
    """`scores` in float64, or in float32 on a device that has no float64."""
    return scores.to(widest_float(scores.device))


def tiny(scores: Tensor) -> float:
    """A floor that keeps a divisor or the argument of a logarithm above 0 in the dtype of `scores`."""
    return max(1e-300, torch.finfo(scores.dtype).tiny)


def at_least_float32(tensor: Tensor) -> Tensor:
    """`tensor` in float32, unless it is float64."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
