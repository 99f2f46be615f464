# The share of images that are filtered. The paper's is 0.05; the other values are ours.
extends: cifar10.yaml
method: [dual_focal, fgr]

reproduce:
  title: The filtered share (ρ) on CIFAR-10
  vary:
    rho: [0.01, 0.05, 0.1, 0.25, 0.5]
  published: {}
