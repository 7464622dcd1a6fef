"""The TensorFlow backend's thresholds, beyond those that it shares with JAX in `xla.tuning`."""

# Multiplications from which TensorFlow's own CPU convolution repays the cut in XLA's program.
OWN_CONVOLUTION_WORK = 2**24

# Up to this many cells, max pooling cell by cell is three times as fast. The program grows with the window.
UNROLLED_POOL_CELLS = 16
