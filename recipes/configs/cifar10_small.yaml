# Cross-entropy, dual focal loss and FGR on all of CIFAR-10, with a network that a CPU can train.
data: uoft-cs/cifar10
model: resnet10t
pretrained: false
model_args: {channels: [16, 32, 64, 128], stem_width: 16, output_stride: 8}
method: [ce, dual_focal, fgr]
epochs: 14
fgr_start: 8
batch_size: 128
optimizer: momentum
lr: 0.1
mixed_precision: bf16
