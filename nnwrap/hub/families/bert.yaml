model_types: {bert: Bert}
takes: text
prefix: bert
options:
  vocab_size: 30522
  hidden_size: 768
  num_hidden_layers: 12
  num_attention_heads: 12
  intermediate_size: 3072
  hidden_act: gelu
  hidden_dropout_prob: 0.1
  attention_probs_dropout_prob: 0.1
  classifier_dropout: null
  max_position_embeddings: 512
  type_vocab_size: 2
  layer_norm_eps: 1.0e-12
  tie_word_embeddings: true
fixed: {position_embedding_type: absolute, is_decoder: false, add_cross_attention: false}
unused: [directionality, "pooler_*", "sbert_ce_*", sentence_transformers, classifier_proj_size]
spare: ["pooler.*", embeddings.position_ids, embeddings.token_type_ids]

parts:
  embeddings:
    - Embedding: {scope: tokens, n_tokens: {vocab_size}, size: {hidden_size}}
    - PositionEmbedding: {scope: positions, max_length: {max_position_embeddings}}
    - Embedding: {scope: token_types, input: types, n_tokens: {type_vocab_size}, size: {hidden_size}}
    - Add: {input: [positions, token_types]}
  block:
    - Residual:
        scope: ""
        layers:
          - MultiHeadAttention:
              {scope: attention, input: {mask: mask}, n_heads: {num_attention_heads}, dropout: {attention_probs_dropout_prob}}
          - Dropout: {rate: {hidden_dropout_prob}}
    - LayerNormalization: {scope: attention_norm, epsilon: {layer_norm_eps}}
    - Residual:
        scope: ""
        layers:
          - Dense: {scope: up, n_nodes: {intermediate_size}, activation: {hidden_act}}
          - Dense: {scope: down, n_nodes: {hidden_size}}
          - Dropout: {rate: {hidden_dropout_prob}}
    - LayerNormalization: {scope: norm, epsilon: {layer_norm_eps}}
layers:
  - Block: {scope: "", layers: {embeddings}}
  - LayerNormalization: {scope: embedding_norm, epsilon: {layer_norm_eps}}
  - Dropout: {rate: {hidden_dropout_prob}}
  - {blocks}
names:
  tokens: embeddings.word_embeddings
  positions: embeddings.position_embeddings
  token_types: embeddings.token_type_embeddings
  embedding_norm: embeddings.LayerNorm
  blocks/#/attention/query: encoder.layer.#.attention.self.query
  blocks/#/attention/key: encoder.layer.#.attention.self.key
  blocks/#/attention/value: encoder.layer.#.attention.self.value
  blocks/#/attention/out: encoder.layer.#.attention.output.dense
  blocks/#/attention_norm: encoder.layer.#.attention.output.LayerNorm
  blocks/#/up: encoder.layer.#.intermediate.dense
  blocks/#/down: encoder.layer.#.output.dense
  blocks/#/norm: encoder.layer.#.output.LayerNorm

heads:
  masked_lm:
    classes: [ForMaskedLM, ForPreTraining]
    layers:
      - Dense: {scope: transform, n_nodes: {hidden_size}, activation: {hidden_act}}
      - LayerNormalization: {scope: norm, epsilon: {layer_norm_eps}}
      - Dense: {scope: output, n_nodes: {vocab_size}, transposed: true, parameters: {tied}}
    names:
      transform: cls.predictions.transform.dense
      norm: cls.predictions.transform.LayerNorm
      output: cls.predictions.decoder
      output/bias: cls.predictions.bias
  classifier:
    classes: [ForSequenceClassification]
    layers:
      - Anonymous: {exp: "x[:, 0]"}
      - Dense: {scope: pooler, n_nodes: {hidden_size}, activation: tanh}
      - Dropout: {rate: {classifier_dropout}}
      - Dense: {scope: output, n_nodes: {n_labels}}
    names: {pooler: bert.pooler.dense, output: classifier}
  token_classifier:
    classes: [ForTokenClassification]
    layers: [{Dropout: {rate: {classifier_dropout}}}, {Dense: {scope: output, n_nodes: {n_labels}}}]
    names: {output: classifier}
  question_answering:
    classes: [ForQuestionAnswering]
    layers: [{Dense: {scope: output, n_nodes: 2}}]
    names: {output: qa_outputs}
