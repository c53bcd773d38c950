# Keep the backbone still: encode each input once, and train only a head. It joins any other method.
only_for: [TextClassifier, ImageClassifier]
model:
  init_args:
    tuning: frozen
defaults_for:
  text: &head
    model:
      init_args:
        head_learning_rate: 3.0e-3
        schedule: cosine
    data:
      init_args:
        batch_size: 64
    trainer:
      max_epochs: 8
  image:
    <<: *head
    model:
      init_args:
        backbone: vit_small_patch14_dinov2.lvd142m
        pooling: both
        image_size: 112
        head_learning_rate: 3.0e-3
        label_smoothing: 0.0
