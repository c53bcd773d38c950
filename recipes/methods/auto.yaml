# Our recommendation: fit a head on a frozen backbone, then adapters, and keep the better by --monitor.
extends: frozen
only_for: [TextClassifier, ImageClassifier]
model:
  init_args:
    tuning: lora
    frozen_share: 0.667
trainer:
  callbacks+:
    - class_path: lightning_imbalance.AutoTuning
    - class_path: lightning_imbalance.Rebalance
      init_args:
        objective: monitor
        power: 0.5
        blend: 0.0
defaults_for:
  text: &tuned
    model:
      init_args:
        learning_rate: 1.0e-3
    trainer:
      max_epochs: 12
  image: *tuned
