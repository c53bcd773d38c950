# Classify your own images (--data.path): class folders, a table of paths, or an npz file.
monitor: val/balanced_accuracy
model:
  class_path: lightning_imbalance.ImageClassifier
  init_args:
    backbone: resnet18.tv_in1k
    image_size: 64
    learning_rate: 5.0e-4
    head_learning_rate: null
    weight_decay: 0.05
    schedule: cosine
    label_smoothing: 0.1
data:
  class_path: lightning_imbalance.ImageDataModule
  init_args:
    batch_size: 128
trainer:
  max_epochs: 8
