# The estimators' default model. They give it its sizes, its cost, and the scales of its inputs and targets.
settings: {width: 100, depth: 1, activation: relu, dropout: 0.0}
dtype: float64  # raw columns such as timestamps need it, and scikit-learn holds results to its precision
input: {shape: [null, {n_features}]}
layers:
  - ObservationNormalization: {epsilon: 0, scope: standardise}
  - Repeat:
      times: {depth}
      layers:
        - Dense: {n_nodes: {width}, activation: {activation}}
        - Dropout: {rate: {dropout}}
  - Dense: {n_nodes: {n_outputs}, scope: last}
train:
  optimizer: {AdamW: {learning_rate: 1e-2}}
  batch_size: 64
  epochs: 30
  early_stopping: {patience: 10, min_delta: 1e-4}
  freeze: standardise
