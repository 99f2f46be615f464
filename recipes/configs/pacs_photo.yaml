# Fine-tuning on PACS photographs alone, with and without fgr_wide's augmentations.
data: pacs
train_domain: photo
holdout: 0.2
model: resnet18.a1_in1k
image_size: 112
squash: true
method: [ce, fgr_wide]
epochs: 4
max_images: 1200
shifts: all
severities: 3
shift_images: 160
save_shifted: false
workers: 0
