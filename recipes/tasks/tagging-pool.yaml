# Have unlabelled posts labelled, round by round: give --data.path, --data.classes and a strategy.
extends: tagging
data:
  class_path: lightning_imbalance.TaggingPoolDataModule
  prior_init_args: keep
