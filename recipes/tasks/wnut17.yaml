# WNUT-17: rare and emerging entities in English posts (CC BY 4.0).
extends: tagging
data:
  init_args:
    path: https://raw.githubusercontent.com/leondz/emerging_entities_17/e52a2d2a71ac1a051ca2d532eef28653c5c02603
    remote_files: [wnut17train.conll, emerging.dev.conll, emerging.test.annotated]
