# The paper's results for Tiny-ImageNet-C were not available.
extends: cifar10.yaml
data: tiny_imagenet
model: cifar_resnet50
model_args: {pooled: 2}
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
gamma: 3
crop_padding: 4

reproduce:
  title: Tiny-ImageNet under corruptions
  published: {}
