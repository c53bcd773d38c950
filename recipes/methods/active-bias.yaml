# Active Bias: draw the examples whose confidence varies.
trainer:
  callbacks+:
    - class_path: lightning_imbalance.ActiveBias
      init_args:
        source: train
        max_warmup_fraction: 0.34  # the full ten epochs would fill a short run
