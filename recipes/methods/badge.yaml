# Active learning on frozen features: BADGE, large and diverse gradients.
extends: frugal
only_for: [TextClassifier, ImageClassifier]
method_options:
  strategy: badge
