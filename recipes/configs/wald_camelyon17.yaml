# Wald et al.'s settings are unknown, so these are the WILDS defaults. Ours are how CLOvE tunes (all layers, in the
# last fifth of the epochs), its weight, and validation and calibration on half of the in-domain test images.
data: camelyon17
validate_in_domain: true
model: densenet121
pretrained: false
head_first: false
image_size: 96
squash: true
augment: none
method: [ce, ce_clove, coral, coral_clove, irmv1, irmv1_clove]
compare: [isotonic, robust_isotonic]
seed: [0, 1, 2, 3]
epochs: 10
fgr_start: 8
batch_size: 32
domains_per_batch: 2
optimizer: momentum
lr: 1.0e-3
lr_decay: 1
head_lr_scale: 1
warmup_epochs: 0
weight_decay: 0.01
decay_all: true
clip_norm: 0
select: accuracy
save_checkpoint: false

reproduce:
  title: Wald et al. on Camelyon17
  small: {model: resnet10t, image_size: 64, max_images: 5000, epochs: 5, fgr_start: 4, seed: [0, 1, 2]}
