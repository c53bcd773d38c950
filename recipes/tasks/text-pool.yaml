# Have unlabelled texts labelled, round by round: give --data.path, --data.classes and a strategy.
extends: text
data:
  class_path: lightning_imbalance.TextPoolDataModule
  prior_init_args: keep
