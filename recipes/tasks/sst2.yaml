# SST-2 sentiment. Its test labels are withheld, so its validation split is tested on.
extends: text
data:
  init_args:
    dataset: stanfordnlp/sst2
    dataset_splits: {train: train, test: validation}
