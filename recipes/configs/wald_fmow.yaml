extends: wald_camelyon17.yaml
data: fmow
model: densenet121.tv_in1k
pretrained: true
image_size: 224
epochs: 60
fgr_start: 48
domains_per_batch: 8
optimizer: adam
lr: 1.0e-4
lr_decay: 0.96
weight_decay: 0
select: worst_group

reproduce:
  title: Wald et al. on FMoW
  small: {model: resnet18.a1_in1k}
  smoke: {domains_per_batch: 2}
