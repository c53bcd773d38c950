# Rebalance without the tuned decision.
method_options:
  objective: null
