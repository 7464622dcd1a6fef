"""From the forms in which users hold data to batches of arrays."""
