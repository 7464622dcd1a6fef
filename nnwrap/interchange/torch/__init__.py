"""Reading PyTorch's state dicts."""
