# Weight the loss by the inverse effective number of examples.
only_for: [TextClassifier, ImageClassifier]
model:
  init_args:
    loss: class-balanced
