# OrganCMNIST: 11 organs in coronal CT slices.
extends: image
data:
  init_args:
    dataset: organcmnist
model:
  init_args:
    flip: none  # left and right organs are different classes
