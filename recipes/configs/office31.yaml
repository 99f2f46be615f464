# Office-31, leaving each domain out in turn. It is in none of the papers; the settings are the recipe's defaults.
# dslr and webcam photograph the same objects, so only amazon is a fair test here. office31_single.yaml has no such flaw.
data: office31
test_domain: amazon
model: resnet50.a1_in1k
method: [ce, fgr_wide]
seed: [0, 1, 2]
save_checkpoint: false

reproduce:
  title: Office-31, leaving one domain out
  vary:
    test_domain: [amazon, dslr, webcam]
  small:
    model: resnet18.a1_in1k
    image_size: 96
    max_images: 400
    epochs: 4
    seed: 0
    workers: 0
