# Google News snippets: 152 long-tailed classes.
extends: text
data:
  init_args:
    path: https://raw.githubusercontent.com/rashadulrakib/short-text-clustering-enhancement/f363b66e6fd51f9dd1db679d2a9ce55538ab9868/data/S
