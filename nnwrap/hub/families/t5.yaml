model_types: {t5: T5}
takes: text
options:
  vocab_size: 32128
  d_model: 512
  d_kv: 64
  d_ff: 2048
  num_layers: 6
  num_decoder_layers: null
  num_heads: 8
  relative_attention_num_buckets: 32
  relative_attention_max_distance: 128
  dropout_rate: 0.1
  layer_norm_epsilon: 1.0e-6
  feed_forward_proj: relu
  tie_word_embeddings: true
  scale_decoder_outputs: null
fixed: {is_decoder: false}
unused: [n_positions, initializer_factor, classifier_dropout, dense_act_fn, is_gated_act]  # two follow from feed_forward_proj
spare: ["*.embed_tokens.weight", "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight", lm_head.weight]

parts:
  plain:
    - Dense: {scope: inner, n_nodes: {d_ff}, with_bias: false, activation: {activation}}
  gated:
    - Dense: {scope: gate, n_nodes: {d_ff}, with_bias: false, activation: {activation}}
    - Dense: {scope: up, input: norm, n_nodes: {d_ff}, with_bias: false}
    - Multiply: {input: [gate, up]}
  attend:
    - RMSNormalization: {scope: "{kind}_norm", epsilon: {layer_norm_epsilon}}
    - MultiHeadAttention:
        scope: {kind}
        input: {inputs}
        n_heads: {num_heads}
        head_size: {d_kv}
        causal: {causal}
        scale: 1.0
        with_bias: false
        dropout: {dropout_rate}
    - Dropout: {rate: {dropout_rate}}
  feed_forward:
    - RMSNormalization: {scope: norm, epsilon: {layer_norm_epsilon}}
    - Block: {scope: "", layers: {widening}}
    - Dropout: {rate: {dropout_rate}}
    - Dense: {scope: down, n_nodes: {d_model}, with_bias: false}
    - Dropout: {rate: {dropout_rate}}
  stack:
    - Embedding: {scope: tokens, n_tokens: {vocab_size}, size: {d_model}, parameters: {shared}}
    - RelativePositionBias:
        scope: positions
        n_heads: {num_heads}
        n_buckets: {relative_attention_num_buckets}
        max_distance: {relative_attention_max_distance}
        causal: {causal}
    - Dropout: {input: tokens, rate: {dropout_rate}}
    - {blocks}
    - RMSNormalization: {scope: norm, epsilon: {layer_norm_epsilon}}
    - Dropout: {rate: {dropout_rate}}
layers: {encoder}
decoder: {decoder}
names:
  tokens: shared
  positions: encoder.block.0.layer.0.SelfAttention.relative_attention_bias
  blocks/#/attention_norm: encoder.block.#.layer.0.layer_norm
  blocks/#/attention/query: encoder.block.#.layer.0.SelfAttention.q
  blocks/#/attention/key: encoder.block.#.layer.0.SelfAttention.k
  blocks/#/attention/value: encoder.block.#.layer.0.SelfAttention.v
  blocks/#/attention/out: encoder.block.#.layer.0.SelfAttention.o
  blocks/#/norm: encoder.block.#.layer.1.layer_norm
  blocks/#/inner: encoder.block.#.layer.1.DenseReluDense.wi
  blocks/#/gate: encoder.block.#.layer.1.DenseReluDense.wi_0
  blocks/#/up: encoder.block.#.layer.1.DenseReluDense.wi_1
  blocks/#/down: encoder.block.#.layer.1.DenseReluDense.wo
  norm: encoder.final_layer_norm
  decoder/positions: decoder.block.0.layer.0.SelfAttention.relative_attention_bias
  decoder/blocks/#/attention_norm: decoder.block.#.layer.0.layer_norm
  decoder/blocks/#/attention/query: decoder.block.#.layer.0.SelfAttention.q
  decoder/blocks/#/attention/key: decoder.block.#.layer.0.SelfAttention.k
  decoder/blocks/#/attention/value: decoder.block.#.layer.0.SelfAttention.v
  decoder/blocks/#/attention/out: decoder.block.#.layer.0.SelfAttention.o
  decoder/blocks/#/cross_norm: decoder.block.#.layer.1.layer_norm
  decoder/blocks/#/cross/query: decoder.block.#.layer.1.EncDecAttention.q
  decoder/blocks/#/cross/key: decoder.block.#.layer.1.EncDecAttention.k
  decoder/blocks/#/cross/value: decoder.block.#.layer.1.EncDecAttention.v
  decoder/blocks/#/cross/out: decoder.block.#.layer.1.EncDecAttention.o
  decoder/blocks/#/norm: decoder.block.#.layer.2.layer_norm
  decoder/blocks/#/inner: decoder.block.#.layer.2.DenseReluDense.wi
  decoder/blocks/#/gate: decoder.block.#.layer.2.DenseReluDense.wi_0
  decoder/blocks/#/up: decoder.block.#.layer.2.DenseReluDense.wi_1
  decoder/blocks/#/down: decoder.block.#.layer.2.DenseReluDense.wo
  decoder/norm: decoder.final_layer_norm

bare: EncoderModel
heads:
  lm:
    classes: [ForConditionalGeneration, WithLMHeadModel]
    layers:
      - Rescale: {scale: {output_scale}}
      - Dense: {scope: output, n_nodes: {vocab_size}, with_bias: false, transposed: true, parameters: {tied}}
    names: {output: lm_head}
