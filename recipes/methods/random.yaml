# Active learning: ask at random. The baseline.
trainer:
  callbacks+:
    - class_path: lightning_imbalance.ActiveLearningLoop
      init_args:
        strategy: random
        budget: 0.25
