# LDAM-DRW: wider margins for rare classes, and class weights for the last fifth.
only_for: [TextClassifier, ImageClassifier]
model:
  init_args:
    loss: ldam
    head: cosine
