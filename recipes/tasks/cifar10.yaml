# CIFAR-10.
extends: image
data:
  init_args:
    dataset: uoft-cs/cifar10
    val_fraction: 0.2
