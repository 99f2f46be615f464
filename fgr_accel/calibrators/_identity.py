"""The choice of no calibrator."""

from torch import Tensor

from fgr_accel.calibrators._base import Rows
from fgr_accel.calibrators._temperature import Scaled


class Uncalibrated(Scaled, kind="none"):
    """Leaves the model's probabilities as they are. It is saved and folded like any other calibrator."""

    def __init__(self) -> None:
        super().__init__()

    def fit_values(self, rows: Rows) -> dict[str, Tensor | float]:
        return {"inverse_temperature": 1.0}

    def summary(self) -> str:
        return "the model's probabilities stay as they are"
