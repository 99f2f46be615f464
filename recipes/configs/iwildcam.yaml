extends: camelyon17.yaml
data: iwildcam
model: resnet50.tv_in1k
image_size: 448
gamma: 7
epochs: 10
batch_size: 32
optimizer: adam
lr: 3.0e-5
weight_decay: 0

reproduce:
  title: iWildCam, at other camera traps
  published_for: ResNet-50
  published:
    fgr: {accuracy: 76.11, ece: 3.34, ece_after_temperature: 2.97, classwise_ece: 0.155, ace: 0.152}
