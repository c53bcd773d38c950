# Active learning, our recommendation: look for the rare classes in frozen features, or for tagging ask for doubtful spans.
trainer:
  callbacks+:
    - class_path: lightning_imbalance.ActiveLearningLoop
      init_args:
        strategy: frugal
        budget: 0.25
        min_steps: 150  # few labels make few steps
        self_training: 2
defaults_for:
  tagging:
    model:
      init_args:
        head: tuned-crf
    trainer:
      max_epochs: 6
  text:
    model:
      init_args:
        tuning: frozen
  image:
    model:
      init_args:
        tuning: frozen
        backbone: vit_small_patch14_dinov2.lvd142m
        pooling: both
        image_size: 112
