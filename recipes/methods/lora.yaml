# Train small adapters in a frozen backbone, with a cosine head from class means, as LIFT does. It joins any other method.
only_for: [TextClassifier, ImageClassifier]
model:
  init_args:
    tuning: lora
trainer:
  callbacks+:
    - class_path: lightning_imbalance.CosineHeadStart
defaults_for:
  text:
    model:
      init_args: &lift
        head: cosine
        loss: balanced-softmax
        tune_thresholds: true
        learning_rate: 1.0e-3
        head_learning_rate: 1.0e-3
        schedule: cosine
    trainer:
      max_epochs: 4
  image:
    model:
      init_args:
        <<: *lift
        backbone: vit_small_patch14_dinov2.lvd142m
        image_size: 112
        pooling: both
        label_smoothing: 0.0
    data:
      init_args:
        batch_size: 64
    trainer:
      max_epochs: 4
