# Tagging: give the spans whose probability passes a threshold tuned on validation data, in place of the best path.
only_for: [SequenceTagger]
model:
  init_args:
    head: tuned-crf
