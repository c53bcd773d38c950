# Draw every class equally often.
trainer:
  callbacks+:
    - class_path: lightning_imbalance.WeightedSampling
      init_args:
        power: 1.0
