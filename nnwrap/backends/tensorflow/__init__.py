"""The TensorFlow backend. Only its modules import TensorFlow, and `distributed` does so on first use."""
