# The FGR paper's second stage, on a published network that fits its training set. Download Yerlan Idelbayev's weights
# from https://github.com/akamaster/pytorch_resnet_cifar10, and give their file as --checkpoint. They have seen all
# 50,000 training images, so half of the test split chooses γ and the epoch, and the other half is scored.
extends: cifar10_head.yaml
model: cifar_resnet20
checkpoint: resnet20.safetensors
trained_on_data: true
method: [ce, dual_focal, filter_only, projection_only, fgr]
seed: [0, 1, 2]
gamma: [1, 3, 5, 8]
save_checkpoint: false

reproduce:
  title: The second stage on a published ResNet
  small:
    cache_features: true
    augment: none
    quality: 18
    max_images: 10000
    epochs: 20
    milestones: [8, 14]
    severities: 3
    shift_images: 2000
  smoke:
    checkpoint: null
    trained_on_data: false
