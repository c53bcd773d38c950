# Rebalance with plain shuffling.
method_options:
  power: 0
