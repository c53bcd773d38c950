# IMDB reviews: 2 balanced classes.
extends: text
data:
  init_args:
    dataset: stanfordnlp/imdb
    val_fraction: 0.2
