# What it costs in calibration to project over all parameters with a constraint gradient that is some steps old.
extends: cifar10.yaml
method: [dual_focal, fgr]
scope: all
save_checkpoint: false

reproduce:
  title: All-parameter scope on CIFAR-10, by how often its constraint is refreshed
  vary:
    refresh: [1, 8]
  small:
    save_shifted: false
  published: {}
