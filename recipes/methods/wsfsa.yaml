# WSFSA: weighted sampling with frequency-aware spatial attention.
extends: ws
only_for: [ImageClassifier]
model:
  init_args:
    attention: fsa
