"""What ordinary images look like to a model. `Reference` is public as `fgr_accel.deployment.Reference`."""
