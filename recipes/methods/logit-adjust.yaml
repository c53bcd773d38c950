# Subtract the log prior from the logits, outside training.
only_for: [TextClassifier, ImageClassifier]
model:
  init_args:
    logit_adjustment: 1.0
