# CIFAR-100.
extends: image
data:
  init_args:
    dataset: uoft-cs/cifar100
    label_column: fine_label
    val_fraction: 0.2
