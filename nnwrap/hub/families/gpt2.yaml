model_types: {gpt2: GPT2}
takes: text
prefix: transformer
matrices: in_out
spellings: {n_embd: hidden_size, n_positions: max_position_embeddings}
options:
  vocab_size: 50257
  max_position_embeddings: 1024
  hidden_size: 768
  n_layer: 12
  n_head: 12
  n_inner: null
  activation_function: gelu_new
  resid_pdrop: 0.1
  embd_pdrop: 0.1
  attn_pdrop: 0.1
  layer_norm_epsilon: 1.0e-5
  scale_attn_weights: true
  scale_attn_by_inverse_layer_idx: false
  tie_word_embeddings: true
fixed: {add_cross_attention: false, n_special: 0}
unused: [n_ctx, "summary_*", predict_special_tokens, reorder_and_upcast_attn]  # scores are float32 anyway
spare: ["h.*.attn.bias", "h.*.attn.masked_bias"]

parts:
  block:
    - Residual:
        scope: ""
        layers:
          - LayerNormalization: {scope: attention_norm, epsilon: {layer_norm_epsilon}}
          - MultiHeadAttention:
              {scope: attention, input: {mask: mask}, n_heads: {n_head}, causal: true, scale: {scale}, dropout: {attn_pdrop}}
          - Dropout: {rate: {resid_pdrop}}
    - Residual:
        scope: ""
        layers:
          - LayerNormalization: {scope: norm, epsilon: {layer_norm_epsilon}}
          - Dense: {scope: up, n_nodes: {n_inner}, activation: {activation_function}}
          - Dense: {scope: down, n_nodes: {hidden_size}}
          - Dropout: {rate: {resid_pdrop}}
layers:
  - Embedding: {scope: tokens, n_tokens: {vocab_size}, size: {hidden_size}}
  - PositionEmbedding: {scope: positions, max_length: {max_position_embeddings}}
  - Dropout: {rate: {embd_pdrop}}
  - {blocks}
  - LayerNormalization: {scope: norm, epsilon: {layer_norm_epsilon}}
names:
  tokens: wte
  positions: wpe
  blocks/#/attention_norm: h.#.ln_1
  blocks/#/attention/query: h.#.attn.c_attn 1/3
  blocks/#/attention/key: h.#.attn.c_attn 2/3
  blocks/#/attention/value: h.#.attn.c_attn 3/3
  blocks/#/attention/out: h.#.attn.c_proj
  blocks/#/norm: h.#.ln_2
  blocks/#/up: h.#.mlp.c_fc
  blocks/#/down: h.#.mlp.c_proj
  norm: ln_f

heads:
  lm:
    classes: [LMHeadModel, ForCausalLM]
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
