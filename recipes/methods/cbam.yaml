# CBAM attention on the last feature map.
only_for: [ImageClassifier]
model:
  init_args:
    attention: cbam
