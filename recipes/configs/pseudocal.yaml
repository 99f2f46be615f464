# Source → target pairs, with a model of the source alone. For an adapted checkpoint, use eval_shift.py --compare.
extends: pacs.yaml
test_domain: null
train_domain: photo
method: ce
compare: [cpcs, transcal, pseudocal_0.55, pseudocal, pseudocal_0.8, oracle]

reproduce:
  title: PseudoCal on pairs of PACS domains
  vary:
    train_domain: [art_painting, cartoon, photo, sketch]
  small:
    holdout: 0.15
