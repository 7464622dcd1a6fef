"""The PyTorch backend. Only its modules import PyTorch, and `distributed` does so on first use."""
