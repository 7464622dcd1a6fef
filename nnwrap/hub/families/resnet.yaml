model_types: {resnet: ResNet}
takes: images
prefix: resnet
options:
  num_channels: 3
  embedding_size: 64
  hidden_sizes: [256, 512, 1024, 2048]
  depths: [3, 4, 6, 3]
  layer_type: bottleneck
  hidden_act: relu
  downsample_in_first_stage: false
  downsample_in_bottleneck: false
unused: [stage_names, out_features, out_indices]
spare: ["*.num_batches_tracked"]

parts:
  convolve:
    - Conv2D: {scope: conv, n_filters: {width}, filter_size: {size}, strides: {stride}, padding: {margin}, with_bias: false}
    - BatchNormalization: {scope: norm, epsilon: 1.0e-5}
    - Activation: {activation: {activation}}
layers:
  - Block: {scope: stem, layers: {stem}}
  - MaxPool2D: {pool_size: 3, strides: 2, padding: 1}
  - Block: {scope: stages, layers: {stages}}
names:
  stem/conv: embedder.embedder.convolution
  stem/norm: embedder.embedder.normalization
  stages/#/#/#/conv: encoder.stages.#.layers.#.layer.#.convolution
  stages/#/#/#/norm: encoder.stages.#.layers.#.layer.#.normalization
  stages/#/#/shortcut/conv: encoder.stages.#.layers.#.shortcut.convolution
  stages/#/#/shortcut/norm: encoder.stages.#.layers.#.shortcut.normalization

heads:
  classifier:
    classes: [ForImageClassification]
    layers: [GlobalAveragePool, {Dense: {scope: output, n_nodes: {n_labels}}}]
    names: {output: classifier.1}
