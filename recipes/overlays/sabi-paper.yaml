# The SABI paper's protocol for text, with BERT-base. It wants a GPU.
extends: sabi-training
only_for: [TextClassifier]
model:
  init_args:
    encoder: google-bert/bert-base-uncased
    pooling: cls
    max_length: 512
