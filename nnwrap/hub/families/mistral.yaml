like: llama
model_types: {mistral: Mistral}
options: {intermediate_size: 14336, num_key_value_heads: 8, max_position_embeddings: 131072, sliding_window: 4096}
