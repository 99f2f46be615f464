# The paper's λ is the filter's JPEG quality. The values are the five levels of its authors' code.
extends: cifar10.yaml
method: [dual_focal, fgr]

reproduce:
  title: The filter's quality (λ) on CIFAR-10
  vary:
    quality: [7, 10, 15, 18, 25]
  published: {}
