# The most that one CPU core gets under corruptions in an hour. The loss was chosen on the four validation corruptions.
extends: cifar10_fast.yaml
method: fgr_wide+label_smoothing
method_args: {label_smoothing: {smoothing: 0.03}}
epochs: 16
holdout: 0.04
shift_images: 5000
compare: []
seed: 0

reproduce:
  title: Sixteen epochs with augmentations and label smoothing on CIFAR-10
