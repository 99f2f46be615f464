# Fine-tuning on PACS photographs alone, with and without the wide views. Score it with train_fgr.py.
data: pacs
train_domain: photo
holdout: 0.2
model: resnet18.a1_in1k
pretrained: true
image_size: 112
squash: true
method: [ce, fgr_wide]
epochs: 6
batch_size: 32
shifts: all
save_shifted: false
workers: 0
