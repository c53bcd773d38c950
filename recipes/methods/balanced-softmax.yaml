# Balanced softmax: add the log prior to the logits in the loss.
only_for: [TextClassifier, ImageClassifier]
model:
  init_args:
    loss: balanced-softmax
