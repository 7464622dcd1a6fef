# From two weeks of weather to the highest temperature of each of the next three days.
data:
  target: temp_max
  window: {size: 14, horizon: 3}
layers:
  - GRU: {n_nodes: 16}
  - Dense: {n_nodes: {n_outputs}}
train:
  optimizer: {AdamW: {learning_rate: 3e-3}}
  validation_split: 0.2  # the end of the series
  early_stopping: {patience: 8}
