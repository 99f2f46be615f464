# Changed predictions by severity, on the cross-entropy models of cifar10.yaml.
extends: cifar10.yaml
method: ce
compare: [vector, cord_vector, matrix, cord_matrix, structured_matrix, cord_structured_matrix, isotonic, cord_isotonic]
save_checkpoint: false

reproduce:
  title: CORD on CIFAR-10 under corruptions
  small:
    save_shifted: false
  published: {}
