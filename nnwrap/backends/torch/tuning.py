"""The PyTorch backend's thresholds. Unless a name says otherwise, they apply on a CPU."""

import torch

# Values from which `where` by arithmetic on bits beats PyTorch's own, which branches.
BRANCHLESS_WHERE_SIZE = 2**13

# `torch.mm` goes through MKL, which leaves AVX-512 unused on AMD processors, and so runs at half of oneDNN's speed.
# On those with AVX2 alone it is as fast or faster. oneDNN costs more to call, so it gets the products with this many
# multiplications or weights, whose every side is wider than the last number.
ONEDNN_PRODUCTS = torch.backends.cpu.get_cpu_capability() != "AVX2"
ONEDNN_PRODUCT_WORK, ONEDNN_WEIGHT_SIZE = 2**21, 2**17
ONEDNN_THINNEST_SIDE = 4

# With so few rows and so many weights, a product waits for memory, and two halves of it are a fifth faster.
FEW_ROWS, FEW_ROWS_WEIGHT_SIZE = 4, 2**18

# The product of two int8 matrices is fast only with VNNI. Without, it takes 30 times as long as one of floats.
INT8_PRODUCTS = bool(getattr(torch.cpu, "_is_vnni_supported", bool)())
# Up to this many rows, the kernel that reads int8 weights as they are beats casting them first.
INT8_WEIGHT_ROWS = 16

# Values in a transposed operand from which oneDNN's kernel for a weight's gradient beats transposing it.
ONEDNN_TRANSPOSED_SIZE = 2**18

# oneDNN copies an LSTM's weights in each call. One step repays the copy of this many.
LSTM_WEIGHTS_PER_STEP = 2**15

# Each of a softmax's few vector lanes adds its terms in turn, which is too rough for a longer row.
LONGEST_SOFTMAX = 2**17

# Batch normalization adds each channel's values in turn. Above the first count, it gets runs of the second.
LARGE_BATCH, NORMALIZATION_ROWS = 2**13, 2**9

# In standard deviations. The rounding error of a larger mean would show in the result, so it is taken out first.
LARGEST_UNCENTRED_MEAN = 8

# A filter's gradient adds one term for each pixel in turn, so the kernel is given this many at a time.
FILTER_GRADIENT_PIXELS = 2**13

# With strides and up to this many channels, the kernel for a convolution's input gradient is four times as slow.
FEW_CHANNELS = 8

# From this many rows and columns, cuBLAS's product with ones is faster than a sum down the columns.
GPU_SUM_ROWS, GPU_SUM_COLUMNS = 256, 16

# CUDA has no product of integers. Its stand-in holds this many terms at a time.
GPU_INTEGER_TERMS = 2**22

# Bytes. CUDA holds a larger copy from the host until the stream's earlier work is done.
GPU_LARGEST_PROMPT_COPY = 2**16
