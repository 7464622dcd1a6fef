# A classifier for a folder of class folders. The first two layers act only in training.
data:
  target: label
  features: {image: Image}
layers:
  - RandomRotation: {degrees: 10, fill: constant}
  - RandomShift: {fraction: 0.08, fill: constant}  # and no flips, since a mirrored digit is not that digit
  - Conv2D: {n_filters: 16, filter_size: 5, activation: relu}
  - MaxPool2D
  - Conv2D: {n_filters: 32, filter_size: 3, activation: relu}
  - MaxPool2D
  - Flatten
  - Dense: {n_nodes: {n_outputs}}
train:
  optimizer: {AdamW: {learning_rate: 5e-3, schedule: {Cosine: {steps: 1700}}}}
  validation_split: 0.1
