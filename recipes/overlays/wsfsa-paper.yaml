# The WSFSA paper's protocol: ResNet-18 for 30 epochs, the first five a learning-rate warm-up.
only_for: [ImageClassifier]
model:
  init_args:
    backbone: resnet18.tv_in1k
    learning_rate: 5.0e-4
    head_learning_rate: null
    weight_decay: 0.05
    schedule: cosine
    lr_warmup: 0.166667
    label_smoothing: 0.1
data:
  init_args:
    batch_size: 128
trainer:
  max_epochs: 30
