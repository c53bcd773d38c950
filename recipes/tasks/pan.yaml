# One PAN 2019 authorship problem: give its folder, such as problem00001, as --data.path.
extends: text
data:
  init_args:
    val_fraction: 0.286  # two of each author's seven texts
    batch_size: 4
trainer:
  max_epochs: 20
