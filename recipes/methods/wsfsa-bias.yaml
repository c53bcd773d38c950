# WSFSA with the logit bias: the paper's ablation.
extends: wsfsa
model:
  init_args:
    logit_adjustment: 1.0
