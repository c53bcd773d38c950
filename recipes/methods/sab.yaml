# SAB: SABI without the class prior.
trainer:
  callbacks+:
    - class_path: lightning_imbalance.SAB
      init_args:
        source: train
        max_warmup_fraction: 0.67  # so that a short run always leaves warm-up
