# Have unlabelled images labelled, round by round: give --data.path, --data.classes and a strategy.
extends: image
data:
  class_path: lightning_imbalance.ImagePoolDataModule
  prior_init_args: keep
