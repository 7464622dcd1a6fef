# A BERT encoder (Devlin et al., 2019) with mean pooling. The defaults are all-MiniLM-L6-v2's.
settings: {n_tokens: 30522, max_length: 512, width: 384, hidden: 1536, n_heads: 12, depth: 6}

input:
  input_ids: {shape: [null, null], dtype: int64}
  attention_mask: {shape: [null, null], dtype: int64}
layers:
  - Anonymous: {exp: x * 0, input: input_ids}  # each text is one segment
  - Embedding: {n_tokens: 2, size: {width}, scope: token_type_embeddings}
  - Embedding: {n_tokens: {n_tokens}, size: {width}, input: input_ids, scope: word_embeddings}
  - Add: {input: [word_embeddings, token_type_embeddings]}
  - PositionEmbedding: {max_length: {max_length}, scope: position_embeddings}
  - LayerNormalization: {epsilon: 1.0e-12, scope: LayerNorm}
  - Repeat:
      times: {depth}
      scope: layer
      layers:
        - Residual:
            scope: ""
            layers:
              - MultiHeadAttention: {n_heads: {n_heads}, input: {mask: attention_mask}, scope: attention/self}
        - LayerNormalization: {epsilon: 1.0e-12, scope: attention/output/LayerNorm}
        - Residual:
            scope: ""
            layers:
              - Dense: {n_nodes: {hidden}, activation: gelu, scope: intermediate/dense}
              - Dense: {n_nodes: {width}, scope: output/dense}
        - LayerNormalization: {epsilon: 1.0e-12, scope: output/LayerNorm}
  - GlobalAveragePool: {input: {mask: attention_mask}}
  - L2Normalization
