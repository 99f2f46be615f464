extends: cifar10.yaml
data: cifar100

reproduce:
  title: CIFAR-100 under corruptions
  published_for: DenseNet-121 on the official CIFAR-100-C
  published:
    dual_focal: {accuracy: 50.17, ece: 9.99, ece_after_temperature: 8.82, classwise_ece: 0.51, ace: 0.49}
    fgr: {accuracy: 52.66, ece: 8.53, ece_after_temperature: 7.57, classwise_ece: 0.47, ace: 0.46}
