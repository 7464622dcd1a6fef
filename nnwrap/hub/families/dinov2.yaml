like: vit
model_types: {dinov2: Dinov2}
prefix: dinov2
options: {mlp_ratio: 4.0, layer_norm_eps: 1.0e-6, patch_size: 14, drop_path_rate: 0.0, use_swiglu_ffn: false}
unused: [layerscale_value, use_mask_token, apply_layernorm, reshape_hidden_states, stage_names, out_features, out_indices]

parts:
  scaled: [{LayerScale: {scope: "{kind}_gain"}}, {StochasticDepth: {rate: {drop_path_rate}}}]
  feed_forward:
    - LayerNormalization: {scope: norm, epsilon: {layer_norm_eps}}
    - Dense: {scope: up, n_nodes: {intermediate_size}, activation: {hidden_act}}
    - Dense: {scope: down, n_nodes: {hidden_size}}
  gated:
    - LayerNormalization: {scope: norm, epsilon: {layer_norm_eps}}
    - Dense: {scope: gate, n_nodes: {intermediate_size}, activation: silu}
    - Dense: {scope: gated, input: norm, n_nodes: {intermediate_size}}
    - Multiply: {input: [gate, gated]}
    - Dense: {scope: out, n_nodes: {hidden_size}}
names:
  blocks/#/attention_norm: encoder.layer.#.norm1
  blocks/#/attention_gain/scale: encoder.layer.#.layer_scale1.lambda1
  blocks/#/norm: encoder.layer.#.norm2
  blocks/#/up: encoder.layer.#.mlp.fc1
  blocks/#/down: encoder.layer.#.mlp.fc2
  blocks/#/gate: encoder.layer.#.mlp.weights_in 1/2
  blocks/#/gated: encoder.layer.#.mlp.weights_in 2/2
  blocks/#/out: encoder.layer.#.mlp.weights_out
  blocks/#/feed_forward_gain/scale: encoder.layer.#.layer_scale2.lambda1

heads:
  classifier:
    layers:
      - Anonymous: {exp: "concat([x[:, 0], reduce_mean(x[:, 1:], 1)], 1)"}
      - Dense: {scope: output, n_nodes: {n_labels}}
