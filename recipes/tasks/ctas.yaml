# CTAS: Chinese sentiment elements, with the first four layers of BERT.
extends: tagging
model:
  init_args:
    encoder: google-bert/bert-base-chinese
    layers: 4
    learning_rate: 1.5e-4
data:
  init_args:
    path: https://raw.githubusercontent.com/pdsxsf/CTAS/ac320dc071d19d0393b209835073692871465f31/dataset
    remote_files: [train.txt, dev.txt, test.txt]
    tag_column: 1  # the last column is part of speech
trainer:
  max_epochs: 3
