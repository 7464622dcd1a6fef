"""What the two backends that compile with XLA share. Nothing here imports a framework."""
