# From Office-31's product pictures to the photographs of two cameras.
extends: office31.yaml
train_domain: amazon
test_domain: null

reproduce:
  title: Office-31, from product pictures alone
  vary:
    train_domain: [amazon]
