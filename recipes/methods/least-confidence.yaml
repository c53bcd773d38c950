# Active learning: ask where the best path or class is least likely.
trainer:
  callbacks+:
    - class_path: lightning_imbalance.ActiveLearningLoop
      init_args:
        strategy: least-confidence
        budget: 0.25
