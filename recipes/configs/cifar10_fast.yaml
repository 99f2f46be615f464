# Cross-entropy beside fgr_wide, on a network that one CPU core trains in 10 to 40 minutes.
data: cifar10
model: cifar_fast
method: [ce, fgr_wide]
gamma: [0.5, 1, 2]  # for --method fgr, chosen on validation images; the paper's 5 leaves this network under-confident
epochs: 6
batch_size: 250
optimizer: nmuon
optimizer_args: {momentum: 0.6}
lr: 0.04
weight_decay: 0.05
warmup_epochs: 0.2
clip_norm: 0
augment: alternating_flip
shifts: all
shift_images: 2000
compare: [shift_aware]
save_shifted: false
workers: 0

reproduce:
  title: FGR with augmentations on CIFAR-10
  small:
    seed: [0, 1, 2]
  smoke:
    model: cifar_fast
    model_args: {channels: [8, 8, 8]}
