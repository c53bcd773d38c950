# Rebalance without the final blend of the head.
method_options:
  blend: 0
