"""Image classifiers whose confidence holds up when their inputs shift."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fgr_accel.hub import Calibrated, load_calibrated, save_calibrated
    from fgr_accel.training import DCTLowPass, GradientRectifier, RandomPerturbation

__version__ = "0.2.0"
__all__ = ["Calibrated", "DCTLowPass", "GradientRectifier", "RandomPerturbation", "load_calibrated", "save_calibrated"]


def __getattr__(name: str) -> Any:
    """Names and subpackages load on first use, so that a command's help need not wait for torch."""
    if name in __all__:
        package = "hub" if name in ("Calibrated", "load_calibrated", "save_calibrated") else "training"
        return getattr(importlib.import_module(f"{__name__}.{package}"), name)
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
