"""Calibrators that are fitted on perturbed copies of the validation images."""

from fgr_accel.calibrators._shift._perturbed_temperature import PerturbedTemperature as PerturbedTemperature
from fgr_accel.calibrators._shift._shift_aware import ShiftAwareTemperature as ShiftAwareTemperature
