format: fgr-accel/run
format_version: 1
data: digits
data_root: null
image_column: null
label_column: null
domain_column: null
test_domain: null
train_domain: null
validate_in_domain: false
holdout: 0.1
max_images: 640
image_size: 16
squash: false
crop_pct: null
mean: null
std: null
augment: none
model: vit_tiny_patch16_224
model_args:
  patch_size: 16
  embed_dim: 8
  depth: 1
  num_heads: 1
  global_pool: avg
pretrained: false
checkpoint: null
freeze_backbone: false
cache_features: false
method:
- fgr
method_args: {}
penalty: null
domains_per_batch: null
gamma:
- 1.0
rho: 0.25
quality:
- 15
- 18
- 25
scope: head
refresh: 1
fgr_start: 1
epochs: 3
batch_size: 32
accumulation: 1
optimizer: adamw
lr: 0.01
head_lr_scale: 10.0
weight_decay: 0.0005
decay_all: false
warmup_epochs: 0.5
milestones: []
lr_decay: null
select: last
clip_norm: 2.0
mixed_precision: 'no'
seed:
- 0
shifts:
- gaussian_noise
corrupted: null
shift_images: null
frost: null
severities:
- 3
calibrator: temperature
compare: []
output: run
save_checkpoint: false
save_shifted: true
workers: 4
trackers: []
push_to_hub: null
public: false
