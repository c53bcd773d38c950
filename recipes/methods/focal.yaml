# Focal loss, with gamma 2.
only_for: [TextClassifier, ImageClassifier]
model:
  init_args:
    loss: focal
