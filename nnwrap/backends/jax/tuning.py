"""The JAX backend's thresholds, beyond those that it shares with TensorFlow in `xla.tuning`."""

# Multiplications in a program from which Triton's products repay the seconds that tuning them takes on a GPU.
TRITON_WORK = 2**33

# Multiplications in a program, and values in one reduction, from which YNNPACK's CPU kernels beat XLA's own.
YNN_PRODUCT_WORK = 2**27
YNN_REDUCTION_SIZE = 2**15

# Bytes. JAX copies a larger feed that is not aligned on another thread, which then runs the program too.
LARGEST_INLINE_FEED = 100_000

# Bytes. Up to here, a prediction is faster with an aligned copy of its feed that is made on the calling thread.
LARGEST_ALIGNED_COPY = 2**20


# A program that compiles sooner than this is not worth a file in the cache on disk.
KEPT_COMPILE_SECONDS = 0.05


# What an executable holds for each step of its program.
BYTES_PER_STEP = 30_000
