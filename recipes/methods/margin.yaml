# Active learning: ask where the two likeliest classes are closest.
trainer:
  callbacks+:
    - class_path: lightning_imbalance.ActiveLearningLoop
      init_args:
        strategy: margin
        budget: 0.25
