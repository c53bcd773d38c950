# Active learning: ask for the most uncertain span of a sentence, under a token budget.
only_for: [SequenceTagger]
trainer:
  callbacks+:
    - class_path: lightning_imbalance.ActiveLearningLoop
      init_args:
        strategy: easal
        budget: 0.25
