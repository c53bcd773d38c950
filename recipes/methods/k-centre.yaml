# Active learning on frozen features: ask about whatever is farthest from the labelled examples.
extends: frugal
only_for: [TextClassifier, ImageClassifier]
method_options:
  strategy: k-centre
