"""The names of the post-hoc methods that a run can be scored with."""

import re

from fgr_accel.calibrators import calibrator_info, list_calibrators

_NAMES = [*list_calibrators(), *(f"cord_{name}" for name in list_calibrators(needs_images=False))]
_TITLES = {name: calibrator_info(name).title for name in _NAMES}
_TITLES |= {"cpcs": "CPCS", "transcal": "TransCal", "oracle": "Oracle temperature"}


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
