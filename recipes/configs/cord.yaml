# The CORD paper's classifiers and split sizes are unknown. This takes any stored predictions, and halves them.
data: logits
files: cifar*
seed: [0, 1, 2, 3, 4]
calibrators: [temperature, vector, matrix, structured_vector, structured_matrix, isotonic, isotonic_temperature]
shares: [0.1, 0.25, 0.5, 0.75, 1]

reproduce:
  title: CORD on stored predictions
  study: cord
  small: {shares: [0.1, 0.3, 1]}
  smoke: {files: "*", seed: [0, 1], shares: [0.5, 1]}
