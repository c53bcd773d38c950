# The SABI paper's training alone: Adam at 1e-5, a second pass for the history, early stopping on the loss.
only_for: [TextClassifier, ImageClassifier]
monitor: val/loss
patience: 5
method_options:
  source: refresh
  max_warmup_fraction: null
model:
  init_args:
    learning_rate: 1.0e-5
    head_learning_rate: null
    weight_decay: 0.0
    schedule: constant
    lr_warmup: 0.0
    label_smoothing: 0.0
trainer:
  max_epochs: 100  # the paper has no limit, but Recency Bias needs a last epoch
