# BloodMNIST: 8 kinds of blood cell.
extends: image
data:
  init_args:
    dataset: bloodmnist
