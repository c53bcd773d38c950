# The SABI paper's protocol for images, with BEiT at 224 px. It wants a GPU.
extends: sabi-training
only_for: [ImageClassifier]
model:
  init_args:
    backbone: beit_base_patch16_224.in22k_ft_in22k
    image_size: 224
    flip: none
    crop: 1.0
data:
  init_args:
    batch_size: 64
