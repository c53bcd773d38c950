# GoEmotions: any number of 28 emotions in a Reddit comment (Apache-2.0).
extends: text
data:
  init_args:
    path: https://raw.githubusercontent.com/google-research/google-research/master/goemotions/data
    remote_files: [train.tsv, dev.tsv, test.tsv]
    header: false
    text_column: "0"
    label_column: "1"
    label_separator: ","
    label_names: [
      admiration, amusement, anger, annoyance, approval, caring, confusion, curiosity, desire, disappointment,
      disapproval, disgust, embarrassment, excitement, fear, gratitude, grief, joy, love, nervousness, optimism,
      pride, realization, relief, remorse, sadness, surprise, neutral
    ]
