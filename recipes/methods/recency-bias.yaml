# Recency Bias: draw the examples whose recent predictions differ.
trainer:
  callbacks+:
    - class_path: lightning_imbalance.RecencyBias
      init_args:
        source: train
        max_warmup_fraction: 0.34  # the full ten epochs would fill a short run
