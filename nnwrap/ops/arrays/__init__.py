"""NumPy's vocabulary, composed from the core ops. Names, positional arguments and results are NumPy's."""
