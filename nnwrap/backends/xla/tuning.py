"""XLA's thresholds. All but the first were measured on a CPU, and apply only there."""

# Terms that `reduce_sum` and `cumsum` add accurately. XLA adds in a tree.
LONGEST_SUM = 2**20

# When more than eight kernels become ready together, XLA wakes other threads, which costs a fifth of a small step.
WRITES_AT_ONCE = 6

# From this inner size and this many multiplications, a product with a transpose folded in is slower than both apart.
TRANSPOSED_PRODUCT_INNER = 128
TRANSPOSED_PRODUCT_WORK = 2**22

# Values in a matrix from which one row's product with its transpose must be kept from copying it.
ONE_ROW_WEIGHT_SIZE = 2**15

# With strides and up to this many channels, the kernel for a convolution's input gradient is four times as slow.
FEW_CHANNELS = 8

# Multiplications in one call of several steps: a few tens of milliseconds. Fewer steps do not repay the loop.
WORK_PER_CALL = 10**9
FEWEST_STEPS_PER_CALL = 4


# Compiling takes about this many seconds, and the second number more for each of the program's steps.
COMPILE_SECONDS, COMPILE_SECONDS_PER_STEP = 0.1, 0.002

# Bytes of weights, which NumPy needs a copy of when it stands in.
LARGEST_COPIED_MODEL = 2**29


# Rows up to which two passes of int8, or plain sums of products, beat casting a quantized matrix to floats.
INT8_TWO_PASS_ROWS, INT8_SUMMED_ROWS = 128, 4

# The terms of a longer sum are first stored.
FUSED_SUM_LENGTH = 32
