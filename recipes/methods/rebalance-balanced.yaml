# Rebalance, with its decision tuned for balanced accuracy.
extends: rebalance
method_options:
  objective: balanced_accuracy
