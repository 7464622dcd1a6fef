"""Rows of the conformance table for volumes, adaptive pooling and resizing. Their references are PyTorch's."""

import torch
import torch.nn.functional as F

from nnwrap.ops.adaptive_pooling import adaptive_avg_pool, adaptive_max_pool
from nnwrap.ops.interpolation import resize
from nnwrap.ops.volumes import avg_pool3d, conv3d, conv3d_transpose, max_pool3d
from tests.ops.table import real, rows


def native(function, *args, **options):
    """A PyTorch function on arrays in nnwrap's layouts: channels last, and filters as (..., in, out)."""

    def reference(x, *filters):
        filters = [torch.tensor(w).movedim((-1, -2), (0, 1)) for w in filters]
        return function(torch.tensor(x).movedim(-1, 1), *filters, *args, **options).movedim(1, -1).numpy()

    return reference


# fmt: off
add = rows("images")
add("conv3d", conv3d, native(F.conv3d), real(2, 3, 2, 2, 2), real(2, 1, 2, 2, 3), order=1)
add("conv3d_transpose", lambda x, w: conv3d_transpose(x, w, (2, 1, 1)), native(F.conv_transpose3d, stride=(2, 1, 1)),
    real(1, 2, 1, 2, 2), real(2, 2, 1, 2, 2), order=0)
add("max_pool3d", max_pool3d, native(F.max_pool3d, 2), real(1, 4, 2, 3, 1), order=0)
add("avg_pool3d", avg_pool3d, native(F.avg_pool3d, 2), real(1, 4, 2, 3, 1), order=0)
add("adaptive_avg_pool", lambda x: adaptive_avg_pool(x, 2), native(F.adaptive_avg_pool1d, 2), real(2, 5, 1), order=0)
add("adaptive_max_pool", lambda x: adaptive_max_pool(x, 2), native(F.adaptive_max_pool1d, 2), real(2, 5, 2))
add("resize", lambda x: resize(x, 5), native(F.interpolate, 5, mode="linear"), real(2, 3, 2), order=1)
# fmt: on
