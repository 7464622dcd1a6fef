"""The NumPy backend. It needs no framework, and it trains."""
