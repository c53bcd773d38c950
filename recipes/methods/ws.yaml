# Draw in proportion to 1 / sqrt(class size): the sampler of WSFSA.
trainer:
  callbacks+:
    - class_path: lightning_imbalance.WeightedSampling
      init_args:
        power: 0.5
