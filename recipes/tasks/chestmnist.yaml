# ChestMNIST: any number of 14 findings on a chest X-ray (CC BY 4.0).
extends: image
monitor: val/macro_f1
model:
  init_args:
    flip: none  # the heart is on one side
data:
  init_args:
    dataset: chestmnist
