# Rebalance without the blend of the head.
method_options:
  blend: 0
