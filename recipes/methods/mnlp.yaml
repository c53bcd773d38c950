# Active learning: least confidence for each word, which does not favour long sentences.
trainer:
  callbacks+:
    - class_path: lightning_imbalance.ActiveLearningLoop
      init_args:
        strategy: mnlp
        budget: 0.25
