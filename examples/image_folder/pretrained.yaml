# The same task for a ResNet-18 that was trained on ImageNet, whose own weights learn at a lower rate.
data:
  target: label
  features: {image: {Image: {size: 64}}}
layers:
  - Pretrained: {scope: backbone, name: timm/resnet18.a1_in1k, head: false}
  - GlobalAveragePool
  - Dense: {n_nodes: {n_outputs}}
train:
  optimizer: {Adam: {learning_rate: 3e-3, groups: [{match: backbone, learning_rate: 5e-4}]}}
  epochs: 1
