# Log to Weights & Biases too, with per-class tables and plots.
trainer:
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: lightning-imbalance
