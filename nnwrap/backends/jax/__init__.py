"""The JAX backend. Only its modules import JAX, and `distributed` does so on first use."""
