# The FGR paper's WILDS settings, from its authors' code. They differ from the WILDS defaults.
data: camelyon17
model: densenet121.tv_in1k
pretrained: true
head_first: false
image_size: 96
squash: true
augment: none
method: [ce, label_smoothing, mixup, augmix, focal, flsd53, dual_focal, brier, mmce, maxent, bsce_gra, fgr]
seed: [0, 1, 2]
gamma: 5
epochs: 12
batch_size: 512
optimizer: momentum
lr: 1.0e-3
lr_decay: 1
head_lr_scale: 1
warmup_epochs: 0
weight_decay: 0.01
decay_all: true
select: ece

reproduce:
  title: Camelyon17, at another hospital
  small:
    model: resnet18.a1_in1k
    method: [ce, fgr_ce, dual_focal, fgr]
    gamma: [0.5, 1, 2, 3, 5]
    image_size: 96
    max_images: 10000
    cache_features: true
    epochs: 10
    batch_size: 128
    optimizer: adamw
    lr: 0.01
    lr_decay: null
  published_for: DenseNet-121
  published:
    dual_focal: {accuracy: 88.03, ece: 2.74, ece_after_temperature: 2.12, classwise_ece: 9.957, ace: 9.956}
    fgr: {accuracy: 89.19, ece: 2.36, ece_after_temperature: 1.82, classwise_ece: 5.714, ace: 5.691}
