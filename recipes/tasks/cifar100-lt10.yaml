# CIFAR-100, long-tailed: the largest class is 10 times the smallest. The test set is balanced.
extends: cifar100
data:
  init_args:
    imbalance_factor: 10
