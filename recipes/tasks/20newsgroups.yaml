# 20 Newsgroups: 20 nearly balanced classes.
extends: text
data:
  init_args:
    dataset: SetFit/20_newsgroups
    label_column: label_text
    val_fraction: 0.2
