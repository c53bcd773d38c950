# Rebalance: a head from class means, tempered sampling and a decision tuned for macro F1.
only_for: [TextClassifier, ImageClassifier]
trainer:
  callbacks+:
    - class_path: lightning_imbalance.Rebalance
      init_args:
        objective: macro_f1
        power: 0.5
        class_mean_head: true
        blend: 0.5
