# PACS, leaving each domain out in turn. It is in none of the papers; the settings are ours.
data: pacs
test_domain: sketch
model: resnet50.a1_in1k
pretrained: true
head_first: false
method: [ce, fgr_ce, dual_focal, fgr]
seed: [0, 1, 2]
epochs: 10

reproduce:
  title: PACS, leaving one domain out, with a CNN
  vary:
    test_domain: [art_painting, cartoon, photo, sketch]
  small:
    image_size: 112
    squash: true
    cache_features: true
    quality: 18
    batch_size: 128
    lr: 0.01
    mixed_precision: bf16
    save_checkpoint: false
