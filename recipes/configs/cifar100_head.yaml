# The same on CIFAR-100, after cifar100.yaml with --output runs/cifar100.
extends: cifar10_head.yaml
data: cifar100
checkpoint: runs/cifar100/ce-seed0/checkpoint
gamma: 3.5
