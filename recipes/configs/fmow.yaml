extends: camelyon17.yaml
data: fmow
image_size: 224
epochs: 60
batch_size: 64
optimizer: adam
lr: 1.0e-4
lr_decay: 0.96
weight_decay: 0

reproduce:
  title: FMoW, in later years
  published:
    fgr: {accuracy: 51.95, ece: 25.06, ece_after_temperature: 3.84, classwise_ece: 0.92, ace: 0.74}
