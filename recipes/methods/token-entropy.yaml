# Active learning: ask where the entropy, summed over the words, is highest.
trainer:
  callbacks+:
    - class_path: lightning_imbalance.ActiveLearningLoop
      init_args:
        strategy: token-entropy
        budget: 0.25
