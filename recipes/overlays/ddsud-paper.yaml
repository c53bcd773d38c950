# The DDSUD paper's protocol: all of BERT, half of the sentences, an 8:1:1 split (--data.split_seed). It wants a GPU.
only_for: [SequenceTagger]
patience: 3  # the paper does not say how long a round trains
method_options:
  budget: 0.5
model:
  init_args:
    encoder: google-bert/bert-base-chinese
    layers: null
    max_length: 256
    learning_rate: 5.0e-5
    head_learning_rate: null
data:
  init_args:
    batch_size: 64
    resplit: true
    test_fraction: 0.1
    val_fraction: 0.111111
trainer:
  max_epochs: 30
