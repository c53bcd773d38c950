# Active learning, our recommendation for tagging: ask for doubtful spans, and end by training on the model's labels too.
extends: tuned-crf
trainer:
  max_epochs: 6  # few labels need more passes
  callbacks+:
    - class_path: lightning_imbalance.ActiveLearningLoop
      init_args:
        strategy: frugal
        initial: 0.025
        budget: 0.25
        min_steps: 150  # the seed set is too small to learn from in a few epochs
        self_training: 2
