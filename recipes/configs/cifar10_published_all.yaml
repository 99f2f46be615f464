# As cifar10_published.yaml, but all layers train. The projection stays on the head, as in the paper's code.
extends: cifar10_published.yaml
freeze_backbone: false
epochs: 5
milestones: []
select: last

reproduce:
  title: All layers of a published ResNet
  small:
    cache_features: false
    augment: crop_flip
    quality: [15, 18, 25]
    gamma: [2, 5]
    max_images: 1536
    epochs: 3
    batch_size: 64
    milestones: []
    shift_images: 600
    workers: 0
