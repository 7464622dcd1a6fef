"""The NumPy backend's thresholds, in numbers of values."""

# From this size, `where` by arithmetic on bits beats NumPy's own, which branches.
BRANCHLESS_WHERE_SIZE = 1024

# Above this size, a sum is faster as a product with ones, and BLAS adds in blocks.
BLAS_SUM_SIZE = 256

# NumPy's own sum of a row longer than this is as fast as BLAS, and adds in pairs.
PAIRWISE_SUM_LENGTH = 1024

# For a smaller result, `np.dot` costs less to call than `np.matmul`.
DOT_SIZE = 4096

# Adam updates this many values at a time, so that its arrays stay in the cache between passes.
ADAM_CHUNK = 2**15


# About how many multiplications, values and calls the kernels get through in a second.
MULTIPLICATIONS_PER_SECOND, VALUES_PER_SECOND, CALLS_PER_SECOND = 5e10, 1e9, 5e5


TRIANGULAR_BLOCK = 64  # rows. Below this, a general solver's needless factoring costs less than more calls.
