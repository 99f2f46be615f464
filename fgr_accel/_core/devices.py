"""What differs between devices: whether they have float64, and how values reach them."""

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
