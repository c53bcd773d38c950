# Classify the texts in your own table (--data.path), with an encoder that suits a laptop.
monitor: val/macro_f1
model:
  class_path: lightning_imbalance.TextClassifier
  init_args:
    encoder: sentence-transformers/all-MiniLM-L6-v2
    learning_rate: 1.0e-4
    head_learning_rate: 3.0e-3
data:
  class_path: lightning_imbalance.TextDataModule
  init_args:
    batch_size: 32
trainer:
  max_epochs: 6
