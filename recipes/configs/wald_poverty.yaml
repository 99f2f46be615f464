# A regression, so there is no CLOvE. The five official folds are averaged.
extends: wald_camelyon17.yaml
data: poverty
test_domain: A
model: resnet18
image_size: null
method: [ce, coral, irmv1]
seed: [0]
epochs: 200
fgr_start: null
batch_size: 64
domains_per_batch: 8
optimizer: adam
lr_decay: 0.96
weight_decay: 0
select: worst_group

reproduce:
  title: Wald et al. on PovertyMap
  vary:
    test_domain: [A, B, C, D, E]
  small: {image_size: null, max_images: 1000, fgr_start: null, seed: [0]}
  smoke: {domains_per_batch: 2, image_size: null, epochs: 1}
