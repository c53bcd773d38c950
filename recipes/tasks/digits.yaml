# scikit-learn's digits, cut to a long tail. It needs no download and no extra, and trains in seconds.
monitor: val/balanced_accuracy
model:
  class_path: lightning_imbalance.ImageClassifier
  init_args:
    backbone: small
    image_size: 8
    flip: none
    crop: 1.0
    learning_rate: 5.0e-3
    head_learning_rate: null
    schedule: cosine
data:
  class_path: lightning_imbalance.ImageDataModule
  init_args:
    dataset: digits
    imbalance_factor: 20
    test_fraction: 0.25
    val_fraction: 0.25
    batch_size: 32
trainer:
  max_epochs: 15
