# Larger backbones, whose scores we have not measured, for auto, lora and frozen. For images it wants a GPU.
only_for: [TextClassifier, ImageClassifier]
defaults_for:
  text:
    model:
      init_args:
        encoder: sentence-transformers/all-mpnet-base-v2
  image:
    model:
      init_args:
        backbone: vit_base_patch14_dinov2.lvd142m
        image_size: 224
