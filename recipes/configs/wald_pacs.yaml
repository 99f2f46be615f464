# Wald et al.'s methods on PACS, which is not in their paper.
extends: pacs.yaml
method: [ce, irmv1, clove]
compare: [isotonic, robust_isotonic, pseudocal]

reproduce:
  title: Training and calibrating across the domains of PACS
