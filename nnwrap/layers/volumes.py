"""Convolutions of volumes, such as scans and video. Filters are (..., in, out) under either conv format."""

from typing import Any

from nnwrap.core.fields import Count
from nnwrap.graph import Tensor
from nnwrap.layers.convolution import _Convolution
from nnwrap.layers.layer import known_size
from nnwrap.layers.spatial import Triple, VolumePadding
from nnwrap.ops.volumes import conv3d, conv3d_transpose, volume
from nnwrap.ops.windows import per_axis


class _Convolution3D(_Convolution):
    def _n_inputs(self, x: Tensor) -> int:
        axis = self.channel_axis()
        volume(x, self.data_format)  # for its error on another number of axes
        return known_size(x, axis)

    def _options(self) -> dict[str, Any]:
        return {name: self.args[name] for name in ("strides", "padding", "dilation", "groups", "data_format")}


class Conv3D(_Convolution3D):
    """Cross-correlation of volumes with `n_filters` filters.

    `filter_size`, `strides` and `dilation` are one number, or one each for depth, height and width. `padding` is valid,
    same, full, a number, or a number or a [before, after] pair for each of those axes.
    """

    n_filters: Count
    filter_size: Triple
    strides: Triple = 1
    padding: VolumePadding = "valid"
    dilation: Triple = 1

    def build(self, x: Tensor) -> Tensor:
        """(batch, depth, height, width, channels) to a volume of `n_filters` channels, or channels first under NCHW."""
        filters = self._filter(x, per_axis(self.filter_size, "filter_size", 3), self._n_inputs(x), self.n_filters)
        return self._finished(conv3d(x, filters, **self._options()))


class Conv3DTranspose(_Convolution3D):
    """The input gradient of a Conv3D, with `n_outputs` channels; its filter is (depth, height, width, n_outputs, in).

    The output's size is size * stride under `padding: same`, and else the smallest that fits, as in PyTorch.
    PyTorch's `padding=1, output_padding=1` is the pair [1, 0] on that axis here.
    """

    is_transposed = True
    n_outputs: Count
    filter_size: Triple
    strides: Triple = 1
    padding: VolumePadding = "valid"
    dilation: Triple = 1

    def build(self, x: Tensor) -> Tensor:
        """(batch, depth, height, width, channels) to a volume of `n_outputs` channels, or channels first under NCHW."""
        filters = self._filter(x, per_axis(self.filter_size, "filter_size", 3), self.n_outputs, self._n_inputs(x))
        return self._finished(conv3d_transpose(x, filters, **self._options()))
