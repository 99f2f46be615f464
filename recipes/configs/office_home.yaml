# The paper's model and schedule are unknown, so these are ours. Its 34% accuracy suggests no pretraining.
data: office_home
test_domain: Art
model: resnet50
pretrained: false
image_size: 224
method: [ce, label_smoothing, mixup, augmix, focal, flsd53, dual_focal, brier, mmce, maxent, bsce_gra, fgr]
seed: [0, 1, 2]
gamma: 5
epochs: 140
fgr_start: 80
optimizer: momentum
lr: 0.05
milestones: [60, 100]

reproduce:
  title: Office-Home, leaving one domain out
  vary:
    test_domain: [Art, Clipart, Product, Real World]
  small:
    model: resnet10t
    image_size: 64
    method: [ce, dual_focal, bsce_gra, fgr]
    gamma: [0.5, 1, 2, 3, 5]
    epochs: 14
    fgr_start: 8
    milestones: []
  published_for: a model and schedule that are unknown
  published:
    ce: {accuracy: 34.20, ece: 36.45, ece_after_temperature: 15.11, classwise_ece: 1.429, ace: 1.238}
    dual_focal: {accuracy: 34.17, ece: 22.91, ece_after_temperature: 14.51, classwise_ece: 1.061, ace: 0.975}
    bsce_gra: {accuracy: 32.55, ece: 21.09, ece_after_temperature: 15.29, classwise_ece: 1.052, ace: 0.991}
    fgr: {accuracy: 34.03, ece: 20.41, ece_after_temperature: 13.93, classwise_ece: 1.018, ace: 0.971}
