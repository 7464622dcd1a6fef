"""The TensorFlow backend's thresholds, beyond those that it shares with JAX in `xla.tuning`."""

# Multiplications from which TensorFlow's own CPU convolution repays the cut in XLA's program.
OWN_CONVOLUTION_WORK = 2**24

# Up to this many cells, max pooling cell by cell is three times as fast. The program grows with the window.
UNROLLED_POOL_CELLS = 16


# What a compiled program holds for each of its steps, in its graph and its executable.
BYTES_PER_STEP = 60_000

# Bytes that dropped programs may hold before they are freed, which makes all the others compile again.
UNUSED_PROGRAM_MEMORY = 2**28


# TensorFlow does not tell the size of XLA's block of temporaries. It is seldom more than this times the program's peak.
TEMPORARIES_PER_PEAK = 2
