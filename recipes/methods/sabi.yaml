# SABI: draw by the uncertainty of the prediction history, blended with a class prior.
trainer:
  callbacks+:
    - class_path: lightning_imbalance.SABI
      init_args:
        source: train
        max_warmup_fraction: 0.67  # so that a short run always leaves warm-up
