# Wald et al.'s three settings. Their ranges of settings and their accuracy floors are unknown, so these are ours.
# A floor is about ten points under the accuracy that the stable feature allows: 1 − α for the digit, 1 − β for colour.
data: mnist
seed: [0, 1, 2]
environments:
  classic: {train: [[0.25, 0.1], [0.25, 0.2]], test: [0.25, 0.9], min_accuracy: 0.65}
  stable digit: {train: [[0.05, 0.1], [0.05, 0.2]], test: [0.05, 0.9], min_accuracy: 0.85}
  stable colour: {train: [[0.1, 0.05], [0.2, 0.05]], test: [0.9, 0.05], min_accuracy: 0.85}
models: {classic: 100, stable digit: 100, stable colour: 100}
train_share: 0.8
steps: 501
hidden: 390
lr: [3.0e-4, 3.0e-3]
l2: [3.0e-4, 3.0e-3]
weight: {irmv1: [1.0e+2, 1.0e+5], clove: [1.0e+2, 1.0e+5]}
warmup: [0.1, 0.5]

reproduce:
  title: Choosing a model by its calibration across domains, on Colored MNIST
  study: colored_mnist
  small:
    models: {classic: 16, stable digit: 3, stable colour: 3}
    train_share: 0.3
    steps: 151
    hidden: 32
    lr: [2.0e-3, 1.0e-2]
  smoke: {models: {classic: 1, stable digit: 1, stable colour: 1}, steps: 4, hidden: 4, seed: [0]}
  published:
    classic: {accuracy: 64.98, mean_ece: -0.92, irm: -0.59}
