# Active learning: DDSUD with the whole sentence's uncertainty (an ablation).
trainer:
  callbacks+:
    - class_path: lightning_imbalance.ActiveLearningLoop
      init_args:
        strategy: ddud
        budget: 0.25
