data: digits
image_column: null
label_column: null
holdout: 0.1
max_images: null
image_size: 16
augment: crop
model: resnet10t
model_args:
  channels:
  - 16
  - 32
  - 64
  - 128
  stem_width: 16
  output_stride: 8
pretrained: false
checkpoint: null
freeze_backbone: false
method:
- ce
- fgr
gamma:
- 0.5
- 1
- 2
- 3
- 5
rho: 0.05
quality:
- 15
- 18
- 25
scope: head
fgr_start: 11
epochs: 20
batch_size: 64
accumulation: 1
optimizer: adamw
lr: 0.003
weight_decay: 0.0005
warmup_epochs: 0.5
milestones: []
clip_norm: 2.0
mixed_precision: 'no'
seed:
- 0
severities:
- 1
- 3
- 5
output: null
workers: 4
trackers: []
