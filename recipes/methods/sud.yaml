# Active learning: DDSUD with a fixed weight of diversity (an ablation).
trainer:
  callbacks+:
    - class_path: lightning_imbalance.ActiveLearningLoop
      init_args:
        strategy: sud
        budget: 0.25
