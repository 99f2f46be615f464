extends: pseudocal.yaml
data: office_home
train_domain: Art

reproduce:
  title: PseudoCal on pairs of Office-Home domains
  vary:
    train_domain: [Art, Clipart, Product, Real World]
