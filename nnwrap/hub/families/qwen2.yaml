like: llama
model_types: {qwen2: Qwen2}
options:
  vocab_size: 151936
  intermediate_size: 22016
  num_key_value_heads: 32
  max_position_embeddings: 32768
  attention_bias: [query, key, value]
  use_sliding_window: false
  sliding_window: 4096
  max_window_layers: 28
  layer_types: null
