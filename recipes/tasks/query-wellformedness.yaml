# Whether a search query is well formed: 2 balanced classes (CC BY-SA 4.0).
extends: text
data:
  init_args:
    path: https://raw.githubusercontent.com/google-research-datasets/query-wellformedness/fb69c21416195cddc797277ea9e4d393226571d2
    remote_files: [train.tsv, dev.tsv, test.tsv]
    label_threshold: 0.8
