model_types: {vit: ViT}
takes: images
prefix: vit
options:
  hidden_size: 768
  num_hidden_layers: 12
  num_attention_heads: 12
  intermediate_size: 3072
  hidden_act: gelu
  hidden_dropout_prob: 0.0
  attention_probs_dropout_prob: 0.0
  layer_norm_eps: 1.0e-12
  image_size: 224
  patch_size: 16
  num_channels: 3
  qkv_bias: true
unused: [encoder_stride, "pooler_*"]
spare: ["pooler.*", embeddings.mask_token]

parts:
  attend:
    - LayerNormalization: {scope: attention_norm, epsilon: {layer_norm_eps}}
    - MultiHeadAttention:
        {scope: attention, n_heads: {num_attention_heads}, with_bias: {biases}, dropout: {attention_probs_dropout_prob}}
    - Dropout: {rate: {hidden_dropout_prob}}
  feed_forward:
    - LayerNormalization: {scope: norm, epsilon: {layer_norm_eps}}
    - Dense: {scope: up, n_nodes: {intermediate_size}, activation: {hidden_act}}
    - Dense: {scope: down, n_nodes: {hidden_size}}
    - Dropout: {rate: {hidden_dropout_prob}}
layers:
  - Conv2D: {scope: patches, n_filters: {hidden_size}, filter_size: {patch_size}, strides: {patch_size}}
  - ImageTokens: {scope: tokens, grid: {grid}}
  - Dropout: {rate: {hidden_dropout_prob}}
  - {blocks}
  - LayerNormalization: {scope: norm, epsilon: {layer_norm_eps}}
names:
  patches: embeddings.patch_embeddings.projection
  tokens/class_token: embeddings.cls_token
  tokens/positions: embeddings.position_embeddings
  blocks/#/attention_norm: encoder.layer.#.layernorm_before
  blocks/#/attention/query: encoder.layer.#.attention.attention.query
  blocks/#/attention/key: encoder.layer.#.attention.attention.key
  blocks/#/attention/value: encoder.layer.#.attention.attention.value
  blocks/#/attention/out: encoder.layer.#.attention.output.dense
  blocks/#/norm: encoder.layer.#.layernorm_after
  blocks/#/up: encoder.layer.#.intermediate.dense
  blocks/#/down: encoder.layer.#.output.dense
  norm: layernorm

heads:
  classifier:
    classes: [ForImageClassification]
    layers: [{Anonymous: {exp: "x[:, 0]"}}, {Dense: {scope: output, n_nodes: {n_labels}}}]
    names: {output: classifier}
