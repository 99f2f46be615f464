"""Calibrators that are fitted on perturbed copies of the validation images."""
