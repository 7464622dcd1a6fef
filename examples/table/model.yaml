# From a car's row in a table to its miles per gallon.
data:
  target: mpg
  kinds:
    name: {Labels: {separator: " ", min_count: 5}}  # a column for each common word, such as `ford` or `diesel`
layers:
  - Dense: {n_nodes: 64, activation: relu}
  - Dropout: {rate: 0.2}
  - Dense: {n_nodes: {n_outputs}}
train:
  optimizer: {AdamW: {learning_rate: 3e-3}}
  validation_split: 0.15
  early_stopping: {patience: 20}
