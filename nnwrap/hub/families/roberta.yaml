like: bert
model_types: {roberta: Roberta, xlm-roberta: XLMRoberta, camembert: Camembert}
prefix: roberta
options: {vocab_size: 50265, pad_token_id: 1}

parts:
  embeddings:
    - Embedding: {scope: tokens, n_tokens: {vocab_size}, size: {hidden_size}}
    # The real tokens are counted on from the padding's id.
    - Anonymous: {input: given, exp: "where(x != {pad_token_id}, cumsum(cast(x != {pad_token_id}, 'int64'), 1), 0) + {pad_token_id}"}
    - Embedding: {scope: positions, n_tokens: {max_position_embeddings}, size: {hidden_size}}
    - Embedding: {scope: token_types, input: types, n_tokens: {type_vocab_size}, size: {hidden_size}}
    - Add: {input: [tokens, positions, token_types]}

heads:
  masked_lm:
    layers:
      - Dense: {scope: transform, n_nodes: {hidden_size}, activation: gelu}
      - LayerNormalization: {scope: norm, epsilon: {layer_norm_eps}}
      - Dense: {scope: output, n_nodes: {vocab_size}, transposed: true, parameters: {tied}}
    names: {transform: lm_head.dense, norm: lm_head.layer_norm, output: lm_head.decoder, output/bias: lm_head.bias}
  classifier:
    layers:
      - Anonymous: {exp: "x[:, 0]"}
      - Dropout: {rate: {classifier_dropout}}
      - Dense: {scope: pooler, n_nodes: {hidden_size}, activation: tanh}
      - Dropout: {rate: {classifier_dropout}}
      - Dense: {scope: output, n_nodes: {n_labels}}
    names: {pooler: classifier.dense, output: classifier.out_proj}
