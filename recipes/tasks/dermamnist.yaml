# DermaMNIST: 7 kinds of skin lesion (CC BY-NC 4.0). Its official split leaks lesions.
extends: image
data:
  init_args:
    dataset: dermamnist
