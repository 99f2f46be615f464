# From one laboratory's blood cells to those of the three others.
extends: blood_cells.yaml
train_domain: barcelona
test_domain: null

reproduce:
  title: Blood cells, from one laboratory alone
  vary:
    train_domain: [barcelona]
