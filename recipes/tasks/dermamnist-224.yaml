# DermaMNIST at 224 px. It wants a GPU.
extends: dermamnist
data:
  init_args:
    medmnist_size: 224
model:
  init_args:
    image_size: 224
