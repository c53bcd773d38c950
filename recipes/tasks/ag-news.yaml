# AG News: 4 balanced classes.
extends: text
data:
  init_args:
    dataset: fancyzhx/ag_news
