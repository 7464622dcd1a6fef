# The same task for DistilBERT, of which only a LoRA adapter and a new head are trained.
data:
  target: subpackage
  features: {paragraph: {Text: {max_length: 48}}}
layers:
  - Pretrained: {name: distilbert/distilbert-base-uncased, head: classifier, n_labels: {n_outputs}}
train:
  lora: {rank: 8, alpha: 16}
  optimizer: {AdamW: {learning_rate: 1e-3}}
  batch_size: 16
  epochs: 1
