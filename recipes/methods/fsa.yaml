# Frequency-aware spatial attention, with the logit bias.
only_for: [ImageClassifier]
model:
  init_args:
    attention: fsa
    logit_adjustment: 1.0
