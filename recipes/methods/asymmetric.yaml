# The asymmetric loss, for multi-label data.
only_for: [TextClassifier, ImageClassifier]
model:
  init_args:
    loss: asymmetric
