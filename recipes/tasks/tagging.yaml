# Tag the words of your own sentences (--data.path): CoNLL columns or JSON Lines.
monitor: val/span_f1
model:
  class_path: lightning_imbalance.SequenceTagger
  init_args:
    encoder: sentence-transformers/all-MiniLM-L6-v2
    learning_rate: 2.0e-4
    head_learning_rate: 3.0e-3
data:
  class_path: lightning_imbalance.TaggingDataModule
  init_args:
    batch_size: 16
trainer:
  max_epochs: 5
