"""The steps from a model and images to a calibrated checkpoint."""
