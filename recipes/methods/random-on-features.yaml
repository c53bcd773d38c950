# Active learning on frozen features: ask at random, with the same model as frugal.
extends: frugal
only_for: [TextClassifier, ImageClassifier]
method_options:
  strategy: random-on-features
