# The FGR paper's second stage on CIFAR-10: the head alone, from a cross-entropy checkpoint. Train that first:
#   python recipes/train_fgr.py --config recipes/configs/cifar10.yaml --method ce --seed 0 --output runs/cifar10
data: cifar10
checkpoint: runs/cifar10/ce-seed0/checkpoint
method: fgr
gamma: 5
epochs: 100
batch_size: 128
optimizer: momentum
lr: 0.01
milestones: [40, 70]
warmup_epochs: 0
decay_all: true
select: ece
augment: crop_flip
shifts: all
severities: [1, 2, 3, 4, 5]
save_shifted: false
