# The distribution-balanced loss, with oversampling, for multi-label data.
extends: oversample
only_for: [TextClassifier, ImageClassifier]
model:
  init_args:
    loss: distribution-balanced
