# Active learning: DDSUD, subsequence uncertainty with a diversity that fades.
trainer:
  callbacks+:
    - class_path: lightning_imbalance.DDSUD
      init_args:
        budget: 0.25
