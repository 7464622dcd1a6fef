model_types: {llama: Llama}
takes: text
prefix: model
options:
  vocab_size: 32000
  hidden_size: 4096
  intermediate_size: 11008
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: null
  head_dim: null
  hidden_act: silu
  max_position_embeddings: 2048
  rms_norm_eps: 1.0e-6
  rope_theta: 10000.0
  rope_scaling: null
  rope_parameters: null
  attention_bias: false
  attention_dropout: 0.0
  mlp_bias: false
  tie_word_embeddings: false
fixed: {rope_interleaved: false, partial_rotary_factor: 1, use_mrope: false}
unused: [pretraining_tp, is_llama_config, max_sequence_length]
spare: ["*.rotary_emb.inv_freq"]

parts:
  block:
    - Residual:
        scope: ""
        layers:
          - RMSNormalization: {scope: attention_norm, epsilon: {rms_norm_eps}}
          - MultiHeadAttention:
              scope: attention
              input: {mask: mask}
              n_heads: {num_attention_heads}
              n_key_value_heads: {num_key_value_heads}
              head_size: {head_dim}
              causal: true
              window: {window}
              rotary_base: {rotary_base}
              with_bias: {attention_bias}
              dropout: {attention_dropout}
    - Residual:
        scope: ""
        layers:
          - RMSNormalization: {scope: norm, epsilon: {rms_norm_eps}}
          - Dense: {scope: gate, n_nodes: {intermediate_size}, with_bias: {mlp_bias}, activation: {hidden_act}}
          - Dense: {scope: up, input: norm, n_nodes: {intermediate_size}, with_bias: {mlp_bias}}
          - Multiply: {input: [gate, up]}
          - Dense: {scope: down, n_nodes: {hidden_size}, with_bias: {mlp_bias}}
layers:
  - Embedding: {scope: tokens, n_tokens: {vocab_size}, size: {hidden_size}}
  - {blocks}
  - RMSNormalization: {scope: norm, epsilon: {rms_norm_eps}}
names:
  tokens: embed_tokens
  blocks/#/attention_norm: layers.#.input_layernorm
  blocks/#/attention/query: layers.#.self_attn.q_proj
  blocks/#/attention/key: layers.#.self_attn.k_proj
  blocks/#/attention/value: layers.#.self_attn.v_proj
  blocks/#/attention/out: layers.#.self_attn.o_proj
  blocks/#/norm: layers.#.post_attention_layernorm
  blocks/#/gate: layers.#.mlp.gate_proj
  blocks/#/up: layers.#.mlp.up_proj
  blocks/#/down: layers.#.mlp.down_proj
  norm: norm

heads:
  lm:
    classes: [ForCausalLM]
    layers: [{Dense: {scope: output, n_nodes: {vocab_size}, with_bias: false, transposed: true, parameters: {tied}}}]
    names: {output: lm_head}
  classifier:
    classes: [ForSequenceClassification]
    layers:
      - Anonymous:  # the last real position
          input: [previous, mask]
          exp: x[0][arange(x[0].shape[0]), argmax(where(x[1], arange(x[0].shape[1]), -1), 1)]
      - Dense: {scope: output, n_nodes: {n_labels}, with_bias: false}
    names: {output: score}
