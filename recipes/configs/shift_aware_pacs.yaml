extends: pacs.yaml
method: [ce, fgr]
compare: [perturbed_temperature, pseudocal, shift_aware, oracle]

reproduce:
  title: A shift-aware temperature on PACS
