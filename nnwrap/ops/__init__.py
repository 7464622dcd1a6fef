"""Everything that can be computed on tensors. Each op means the same on every backend."""

# isort: off
# fmt: off
from nnwrap.graph.tensor import METHODS, OPERATORS
from nnwrap.ops import adam, fft, indexing, linalg, updates  # noqa: F401
from nnwrap.ops.arrays import methods
from nnwrap.ops.activations import (
    elu, gelu, leaky_relu, log_softmax, mish, relu, selu, sigmoid, silu, softmax, softplus,
)
from nnwrap.ops.adaptive_pooling import adaptive_avg_pool, adaptive_max_pool
from nnwrap.ops.arithmetic import (
    abs, add, cos, divide, divide_no_nan, erf, exp, expm1, floor, floor_divide, log, log1p, maximum, minimum, modulo,
    multiply, negative, power, safe_log, sign, sin, sqrt, square, subtract, tanh,
)
from nnwrap.ops.arrays.activations import celu, glu, hard_sigmoid, hard_silu, hard_tanh, relu6, softsign
from nnwrap.ops.arrays.bitwise import (
    bitwise_and, bitwise_invert, bitwise_left_shift, bitwise_or, bitwise_right_shift, bitwise_xor,
)
from nnwrap.ops.arrays.contraction import cross, einsum, inner, kron, outer, tensordot, vdot, vecdot
from nnwrap.ops.arrays.creation import (
    asarray, astype, diag, diag_embed, diagflat, diagonal, empty, empty_like, eye, full_like, linspace, logspace,
    meshgrid, result_type, trace, tri, tril, triu,
)
from nnwrap.ops.arrays.elementwise import (
    cbrt, ceil, clip, copysign, exp2, fmax, fmin, fmod, heaviside, hypot, isclose, isfinite, isinf, isnan, isneginf,
    isposinf, ldexp, log10, log2, log_sigmoid, logaddexp, logaddexp2, logical_xor, nan_to_num, nextafter, positive, pow,
    reciprocal, remainder, round, rsqrt, signbit, trunc,
)
from nnwrap.ops.arrays.manipulation import (
    append, broadcast_arrays, broadcast_shapes, column_stack, concatenate, diff, hstack, matrix_transpose, moveaxis,
    pad, permute_dims, ravel, roll, rot90, swapaxes, unstack, vstack,
)
from nnwrap.ops.arrays.multiplying import cumprod, prod
from nnwrap.ops.arrays.searching import (
    bincount, digitize, histogram, isin, searchsorted, select, slice, slice_update, take, unravel_index,
)
from nnwrap.ops.arrays.segments import segment_max, segment_mean, segment_min, segment_prod
from nnwrap.ops.arrays.special import digamma, erfc, erfinv, lgamma
from nnwrap.ops.arrays.statistics import (
    all, allclose, any, average, corrcoef, count_nonzero, cov, cumulative_prod, cumulative_sum, logsumexp, max, mean,
    median, min, nanmax, nanmean, nanmin, nansum, percentile, ptp, quantile, std, sum, trapezoid, var,
)
from nnwrap.ops.arrays.trigonometry import (
    acos, acosh, arccos, arccosh, arcsin, arcsinh, arctan, arctan2, arctanh, asin, asinh, atan, atan2, atanh, cosh,
    deg2rad, rad2deg, sinc, sinh, tan,
)
from nnwrap.ops.attend import attention, attention_weights
from nnwrap.ops.autodiff import compute_gradient, gradients
from nnwrap.ops.base import (
    broadcast_to, cast, constant, full, identity, ones, ones_like, size, stop_gradient, zeros, zeros_like,
)
from nnwrap.ops.branches import cond, while_loop
from nnwrap.ops.checks import check, check_numerics
from nnwrap.ops.clipping import clip_by_norm, clip_by_value, clip_grads_by_global_norm, clip_grads_by_norm, global_norm
from nnwrap.ops.convolution import conv1d, conv2d, conv2d_transpose
from nnwrap.ops.derivatives import jacobian, jvp
from nnwrap.ops.indexing import argsort, gather, gather_nd, one_hot, sort, take_along_axis, top_k
from nnwrap.ops.interpolation import resize
from nnwrap.ops.logic import (
    equal, greater, greater_equal, is_finite, is_nan, less, less_equal, logical_and, logical_not, logical_or, not_equal,
    where,
)
from nnwrap.ops.loops import scan
from nnwrap.ops.mode import by_mode
from nnwrap.ops.native import custom
from nnwrap.ops.normalization import normalize
from nnwrap.ops.pooling import avg_pool2d, max_pool2d
from nnwrap.ops.products import dot, linear, matmul
from nnwrap.ops.random import dropout, random_categorical, random_integers, random_normal, random_uniform
from nnwrap.ops.recomputation import recompute
from nnwrap.ops.reductions import (
    argmax, argmin, cumsum, reduce_all, reduce_any, reduce_logsumexp, reduce_max, reduce_mean, reduce_min, reduce_sum,
    reduce_variance,
)
from nnwrap.ops.rotary import rotary
from nnwrap.ops.scatter import (
    scatter_add, scatter_nd_add, scatter_nd_sub, scatter_nd_update, scatter_sub, scatter_update, segment_sum,
)
from nnwrap.ops.shapes import (
    arange, concat, expand_dims, flip, move_axis, repeat, reshape, split, squeeze, stack, tile, transpose,
)
from nnwrap.ops.updates import assertion, assign_rows, build_sync_op, group, reset_rows
from nnwrap.ops.vectorize import vmap
from nnwrap.ops.volumes import avg_pool3d, conv3d, conv3d_transpose, max_pool3d

__all__ = [
    "abs", "acos", "acosh", "adaptive_avg_pool", "adaptive_max_pool", "add", "all", "allclose", "any", "append",
    "arange", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "argmax", "argmin", "argsort",
    "asarray", "asin", "asinh", "assertion", "assign_rows", "astype", "atan", "atan2", "atanh", "attention",
    "attention_weights", "average", "avg_pool2d", "avg_pool3d", "bincount", "bitwise_and", "bitwise_invert",
    "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "broadcast_arrays", "broadcast_shapes",
    "broadcast_to", "build_sync_op", "by_mode", "cast", "cbrt", "ceil", "celu", "check", "check_numerics", "clip",
    "clip_by_norm", "clip_by_value", "clip_grads_by_global_norm", "clip_grads_by_norm", "column_stack",
    "compute_gradient", "concat", "concatenate", "cond", "constant", "conv1d", "conv2d", "conv2d_transpose", "conv3d",
    "conv3d_transpose", "copysign", "corrcoef", "cos", "cosh", "count_nonzero", "cov", "cross", "cumprod", "cumsum",
    "cumulative_prod", "cumulative_sum", "custom", "deg2rad", "diag", "diag_embed", "diagflat", "diagonal", "diff",
    "digamma", "digitize", "divide", "divide_no_nan", "dot", "dropout", "einsum", "elu", "empty", "empty_like", "equal",
    "erf", "erfc", "erfinv", "exp", "exp2", "expand_dims", "expm1", "eye", "fft", "flip", "floor", "floor_divide",
    "fmax", "fmin", "fmod", "full", "full_like", "gather", "gather_nd", "gelu", "global_norm", "glu", "gradients",
    "greater", "greater_equal", "group", "hard_sigmoid", "hard_silu", "hard_tanh", "heaviside", "histogram", "hstack",
    "hypot", "identity", "inner", "is_finite", "is_nan", "isclose", "isfinite", "isin", "isinf", "isnan", "isneginf",
    "isposinf", "jacobian", "jvp", "kron", "ldexp", "leaky_relu", "less", "less_equal", "lgamma", "linalg", "linear",
    "linspace", "log", "log1p", "log2", "log10", "log_sigmoid", "log_softmax", "logaddexp", "logaddexp2", "logical_and",
    "logical_not", "logical_or", "logical_xor", "logspace", "logsumexp", "matmul", "matrix_transpose", "max",
    "max_pool2d", "max_pool3d", "maximum", "mean", "median", "meshgrid", "min", "minimum", "mish", "modulo",
    "move_axis", "moveaxis", "multiply", "nan_to_num", "nanmax", "nanmean", "nanmin", "nansum", "negative", "nextafter",
    "normalize", "not_equal", "one_hot", "ones", "ones_like", "outer", "pad", "percentile", "permute_dims", "positive",
    "pow", "power", "prod", "ptp", "quantile", "rad2deg", "random_categorical", "random_integers", "random_normal",
    "random_uniform", "ravel", "reciprocal", "recompute", "reduce_all", "reduce_any", "reduce_logsumexp", "reduce_max",
    "reduce_mean", "reduce_min", "reduce_sum", "reduce_variance", "relu", "relu6", "remainder", "repeat", "reset_rows",
    "reshape", "resize", "result_type", "roll", "rot90", "rotary", "round", "rsqrt", "safe_log", "scan", "scatter_add",
    "scatter_nd_add", "scatter_nd_sub", "scatter_nd_update", "scatter_sub", "scatter_update", "searchsorted",
    "segment_max", "segment_mean", "segment_min", "segment_prod", "segment_sum", "select", "selu", "sigmoid", "sign",
    "signbit", "silu", "sin", "sinc", "sinh", "size", "slice", "slice_update", "softmax", "softplus", "softsign",
    "sort", "split", "sqrt", "square", "squeeze", "stack", "std", "stop_gradient", "subtract", "sum", "swapaxes",
    "take", "take_along_axis", "tan", "tanh", "tensordot", "tile", "top_k", "trace", "transpose", "trapezoid", "tri",
    "tril", "triu", "trunc", "unravel_index", "unstack", "var", "vdot", "vecdot", "vmap", "vstack", "where",
    "while_loop", "zeros", "zeros_like",
]
# fmt: on

OPERATORS.update({name: globals()[name] for name in __all__}, index=indexing.index, assignable=updates.assignable)
METHODS.update(methods.METHODS)
