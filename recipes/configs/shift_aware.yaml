# ShiftAwareTemperature beside other temperatures, on the models of cifar10.yaml.
extends: cifar10.yaml
method: [ce, fgr]
compare: [perturbed_temperature, pseudocal, shift_aware, oracle]
save_checkpoint: false

reproduce:
  title: A shift-aware temperature on CIFAR-10
  small:
    shift_images: null
    save_shifted: false
  published: {}
