# From a paragraph to the subpackage that it documents: the mean of its words' vectors, and a linear layer.
data:
  target: subpackage
  features: {paragraph: {Text: {max_length: 96}}}
  group: module  # a module's paragraphs resemble each other, so they are all trained on or all validated on
layers:
  - Embedding: {n_tokens: {n_tokens}, size: 32, initializers: {weight: {Normal: {stddev: 0.01}}}}
  - Dropout: {rate: 0.5}
  - GlobalAveragePool  # leaves the padding out
  - Dense: {n_nodes: {n_outputs}}
train:
  optimizer: {Adam: {learning_rate: 5e-3}}
  validation_split: 0.15
  early_stopping: {patience: 5}
