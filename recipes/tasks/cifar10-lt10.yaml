# CIFAR-10, long-tailed: the largest class is 10 times the smallest. The test set is balanced.
extends: cifar10
data:
  init_args:
    imbalance_factor: 10
