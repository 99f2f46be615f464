"""The names of the post-hoc methods that a run can be scored with."""

import re

from fgr_accel.calibrators import METHODS

_TITLES = {
    "none": "Uncalibrated",
    "shift_aware": "Shift-aware",
    "perturbed_temperature": "Perturbed-set temperature",
    "pseudocal": "PseudoCal, λ = 0.65",
    "cpcs": "CPCS",
    "transcal": "TransCal",
    "oracle": "Oracle temperature",
}
_TITLES |= {name: name.replace("_", " ").capitalize() for name in METHODS}
_TITLES |= {f"cord_{name}": f"{_TITLES[name]} + CORD" for name in METHODS}


def blend_share(name: str) -> float | None:
    """λ, for a name such as "pseudocal_0.7"."""
    match = re.fullmatch(r"pseudocal_(0\.\d+)", name)
    return float(match[1]) if match and float(match[1]) > 0.5 else None


def title(name: str) -> str:
    if share := blend_share(name):
        return f"PseudoCal, λ = {share:g}"
    if name not in _TITLES:
        plain = ", ".join(known for known in _TITLES if not known.startswith("cord_"))
        raise ValueError(f"choose from {plain}; cord_ before a calibrator; or pseudocal_0.7 for another share")
    return _TITLES[name]
