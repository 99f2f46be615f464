"""Image classifiers whose confidence holds up when their inputs shift."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fgr_accel.hub import Calibrated, load_calibrated, save_calibrated
    from fgr_accel.training import DCTLowPass, GradientRectifier, RandomPerturbation
    from fgr_accel.workflow import calibrate, open_images, threshold

__version__ = "0.3.0"
_PACKAGE_OF = {
    **dict.fromkeys(["Calibrated", "load_calibrated", "save_calibrated"], "hub"),
    **dict.fromkeys(["DCTLowPass", "GradientRectifier", "RandomPerturbation"], "training"),
    **dict.fromkeys(["calibrate", "open_images", "threshold"], "workflow"),
}
__all__ = [
    "Calibrated",
    "DCTLowPass",
    "GradientRectifier",
    "RandomPerturbation",
    "calibrate",
    "load_calibrated",
    "open_images",
    "save_calibrated",
    "threshold",
]


def __getattr__(name: str) -> Any:
    """Names and subpackages load on first use, so that a command's help need not wait for torch."""
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}.{_PACKAGE_OF[name]}"), name)
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
