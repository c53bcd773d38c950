# Active learning, experimental: ask for the spans with the most doubt for each word.
only_for: [SequenceTagger]
trainer:
  callbacks+:
    - class_path: lightning_imbalance.ActiveLearningLoop
      init_args:
        strategy: frugal
        initial: 0.025
        budget: 0.25
        min_steps: 150  # the seed set is too small to learn from in a few epochs
