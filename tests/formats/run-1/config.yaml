format: fgr-accel/run
format_version: 1
data: digits
image_column: null
label_column: null
holdout: 0.1
max_images: 64
image_size: 16
augment: crop
model: resnet10t
model_args:
  channels:
  - 4
  - 4
  - 4
  - 4
  stem_width: 4
  output_stride: 8
pretrained: false
checkpoint: null
freeze_backbone: false
method:
- fgr
gamma:
- 1.0
rho: 0.05
quality:
- 15
- 18
- 25
scope: head
fgr_start: 0
epochs: 1
batch_size: 64
accumulation: 1
optimizer: adamw
lr: 0.001
weight_decay: 0.0005
warmup_epochs: 0.5
milestones: []
clip_norm: 2.0
mixed_precision: 'no'
seed:
- 0
shifts:
- gaussian_noise
- gaussian_blur
- contrast
frost: null
severities:
- 1
output: null
workers: 4
trackers: []
push_to_hub: null
public: false
