# Rebalance without the class-mean head.
method_options:
  class_mean_head: false
