like: bert
model_types: {distilbert: DistilBert}
prefix: distilbert
spellings:
  dim: hidden_size
  n_layers: num_hidden_layers
  n_heads: num_attention_heads
  hidden_dim: intermediate_size
  activation: hidden_act
  dropout: hidden_dropout_prob
  attention_dropout: attention_probs_dropout_prob
options: {num_hidden_layers: 6, qa_dropout: 0.1, seq_classif_dropout: 0.2}
unused: [sinusoidal_pos_embds, tie_weights_]  # the table of positions is stored either way

parts:
  embeddings:
    - Embedding: {scope: tokens, n_tokens: {vocab_size}, size: {hidden_size}}
    - PositionEmbedding: {scope: positions, max_length: {max_position_embeddings}}
  block:
    - Residual:
        scope: ""
        layers:
          - MultiHeadAttention:
              {scope: attention, input: {mask: mask}, n_heads: {num_attention_heads}, dropout: {attention_probs_dropout_prob}}
    - LayerNormalization: {scope: attention_norm, epsilon: {layer_norm_eps}}
    - Residual:
        scope: ""
        layers:
          - Dense: {scope: up, n_nodes: {intermediate_size}, activation: {hidden_act}}
          - Dense: {scope: down, n_nodes: {hidden_size}}
          - Dropout: {rate: {hidden_dropout_prob}}
    - LayerNormalization: {scope: norm, epsilon: {layer_norm_eps}}
names:
  blocks/#/attention/query: transformer.layer.#.attention.q_lin
  blocks/#/attention/key: transformer.layer.#.attention.k_lin
  blocks/#/attention/value: transformer.layer.#.attention.v_lin
  blocks/#/attention/out: transformer.layer.#.attention.out_lin
  blocks/#/attention_norm: transformer.layer.#.sa_layer_norm
  blocks/#/up: transformer.layer.#.ffn.lin1
  blocks/#/down: transformer.layer.#.ffn.lin2
  blocks/#/norm: transformer.layer.#.output_layer_norm

heads:
  masked_lm:
    names: {transform: vocab_transform, norm: vocab_layer_norm, output: vocab_projector}
  classifier:
    layers:
      - Anonymous: {exp: "x[:, 0]"}
      - Dense: {scope: pooler, n_nodes: {hidden_size}, activation: relu}
      - Dropout: {rate: {seq_classif_dropout}}
      - Dense: {scope: output, n_nodes: {n_labels}}
    names: {pooler: pre_classifier, output: classifier}
  question_answering:
    layers: [{Dropout: {rate: {qa_dropout}}}, {Dense: {scope: output, n_nodes: 2}}]
