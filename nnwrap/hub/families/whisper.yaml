model_types: {whisper: Whisper}
takes: audio
prefix: model
options:
  vocab_size: 51865
  num_mel_bins: 80
  d_model: 384
  encoder_layers: 4
  encoder_attention_heads: 6
  encoder_ffn_dim: 1536
  decoder_layers: 4
  decoder_attention_heads: 6
  decoder_ffn_dim: 1536
  activation_function: gelu
  dropout: 0.0
  attention_dropout: 0.0
  activation_dropout: 0.0
  max_source_positions: 1500
  max_target_positions: 448
  tie_word_embeddings: true
fixed: {encoder_layerdrop: 0, decoder_layerdrop: 0, scale_embedding: false, apply_spec_augment: false}
unused: [num_hidden_layers, init_std, median_filter_width, "mask_*", classifier_proj_size, use_weighted_layer_sum]

parts:
  attend:
    - LayerNormalization: {scope: "{kind}_norm"}
    - MultiHeadAttention:
        scope: {kind}
        input: {inputs}
        n_heads: {n_heads}
        causal: {causal}
        with_bias: [query, value, out]
        dropout: {attention_dropout}
    - Dropout: {rate: {dropout}}
  feed_forward:
    - LayerNormalization: {scope: norm}
    - Dense: {scope: up, n_nodes: {inner}, activation: {activation_function}}
    - Dropout: {rate: {activation_dropout}}
    - Dense: {scope: down, n_nodes: {d_model}}
    - Dropout: {rate: {dropout}}
layers:
  - Anonymous: {exp: x.mT}
  - Conv1D: {scope: conv_a, n_filters: {d_model}, filter_size: 3, padding: 1, activation: gelu}
  - Conv1D: {scope: conv_b, n_filters: {d_model}, filter_size: 3, padding: 1, strides: 2, activation: gelu}
  - PositionEmbedding: {scope: positions, max_length: {max_source_positions}, frozen: true}
  - Dropout: {rate: {dropout}}
  - {encoder}
  - LayerNormalization: {scope: norm}
decoder:
  - Embedding: {scope: tokens, n_tokens: {vocab_size}, size: {d_model}}
  - PositionEmbedding: {scope: positions, max_length: {max_target_positions}}
  - Dropout: {rate: {dropout}}
  - {decoder}
  - LayerNormalization: {scope: norm}
names:
  conv_a: encoder.conv1
  conv_b: encoder.conv2
  positions: encoder.embed_positions
  blocks/#/attention_norm: encoder.layers.#.self_attn_layer_norm
  blocks/#/attention/query: encoder.layers.#.self_attn.q_proj
  blocks/#/attention/key: encoder.layers.#.self_attn.k_proj
  blocks/#/attention/value: encoder.layers.#.self_attn.v_proj
  blocks/#/attention/out: encoder.layers.#.self_attn.out_proj
  blocks/#/norm: encoder.layers.#.final_layer_norm
  blocks/#/up: encoder.layers.#.fc1
  blocks/#/down: encoder.layers.#.fc2
  norm: encoder.layer_norm
  decoder/tokens: decoder.embed_tokens
  decoder/positions: decoder.embed_positions
  decoder/blocks/#/attention_norm: decoder.layers.#.self_attn_layer_norm
  decoder/blocks/#/attention/query: decoder.layers.#.self_attn.q_proj
  decoder/blocks/#/attention/key: decoder.layers.#.self_attn.k_proj
  decoder/blocks/#/attention/value: decoder.layers.#.self_attn.v_proj
  decoder/blocks/#/attention/out: decoder.layers.#.self_attn.out_proj
  decoder/blocks/#/cross_norm: decoder.layers.#.encoder_attn_layer_norm
  decoder/blocks/#/cross/query: decoder.layers.#.encoder_attn.q_proj
  decoder/blocks/#/cross/key: decoder.layers.#.encoder_attn.k_proj
  decoder/blocks/#/cross/value: decoder.layers.#.encoder_attn.v_proj
  decoder/blocks/#/cross/out: decoder.layers.#.encoder_attn.out_proj
  decoder/blocks/#/norm: decoder.layers.#.final_layer_norm
  decoder/blocks/#/up: decoder.layers.#.fc1
  decoder/blocks/#/down: decoder.layers.#.fc2
  decoder/norm: decoder.layer_norm

heads:
  lm:
    classes: [ForConditionalGeneration]
    layers: [{Dense: {scope: output, n_nodes: {vocab_size}, with_bias: false, transposed: true, parameters: {tied}}}]
    names: {output: proj_out}
