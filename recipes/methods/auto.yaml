# Our recommendation: fit a head on a frozen backbone, then adapters, and keep the better by --monitor.
extends: frozen
only_for: [TextClassifier, ImageClassifier]
model:
  init_args:
    tuning: lora
trainer:
  callbacks+:
    - class_path: lightning_imbalance.AutoTuning
    - class_path: lightning_imbalance.Rebalance
      init_args:
        objective: monitor
        power: 0.5
defaults_for:
  text:
    model:
      init_args:
        learning_rate: 1.0e-3
        frozen_share: 0.57
    trainer:
      max_epochs: 14
  image:
    model:
      init_args:
        learning_rate: 1.0e-3
        frozen_share: 0.57
        lora_depth: 0.5
    trainer:
      max_epochs: 14
