# The FGR paper's CIFAR-10 table, with the schedule of its authors' code.
data: cifar10
model: cifar_densenet121
pretrained: false
method: [ce, label_smoothing, mixup, augmix, focal, flsd53, dual_focal, brier, mmce, maxent, bsce_gra, fgr]
seed: [0, 1, 2]
gamma: 5
epochs: 350
fgr_start: 200
batch_size: 128
optimizer: momentum
lr: 0.1
milestones: [150, 250]
warmup_epochs: 0
decay_all: true
select: ece
augment: crop_flip
shifts: all
severities: [1, 2, 3, 4, 5]
save_shifted: false

reproduce:
  title: CIFAR-10 under corruptions
  small:
    model: resnet10t
    model_args: {channels: [32, 64, 96, 128], stem_width: 16}
    method: [ce, fgr_ce, dual_focal, fgr, filter_only, projection_only]
    gamma: [0.5, 1, 2, 3, 5]
    epochs: 14
    fgr_start: 8
    milestones: []
    warmup_epochs: 0.5
    decay_all: false
    select: last
    mixed_precision: bf16
    shift_images: 2000
    save_shifted: true
  published_for: DenseNet-121 on the official CIFAR-10-C
  published:
    dual_focal: {accuracy: 70.18, ece: 16.19, ece_after_temperature: 15.12, classwise_ece: 4.28, ace: 4.23}
    maxent: {accuracy: 71.98, ece: 11.62, ece_after_temperature: 13.63, classwise_ece: 3.62, ace: 3.62}
    fgr: {accuracy: 75.12, ece: 9.02, ece_after_temperature: 9.90, classwise_ece: 3.12, ace: 3.09}
