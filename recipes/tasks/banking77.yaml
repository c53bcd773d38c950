# Banking77: 77 intents in a bank's customer queries (CC BY 4.0).
extends: text
data:
  init_args:
    path: https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/57ec275d8078af65b7731c2a98be812d844a6d6b/banking_data
    remote_files: [train.csv, test.csv]
    label_column: category
