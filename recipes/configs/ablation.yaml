# FGR's two halves, and symmetric rules in place of its projection. The rules' settings are ours.
extends: cifar10.yaml
method: [dual_focal, fgr, filter_only, projection_only, weighted_sum, pcgrad, cagrad]

reproduce:
  title: The parts of FGR on CIFAR-10
