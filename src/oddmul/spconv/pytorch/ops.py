"""The grids that layers give."""

from collections.abc import Sequence

from oddmul.sparse.rulebook import strided_shape, transposed_shape

_Sizes = Sequence[int]


def get_conv_output_size(
    input_size: _Sizes, kernel_size: _Sizes, stride: _Sizes, padding: _Sizes, dilation: _Sizes
) -> list[int]:
    return list(strided_shape(input_size, kernel_size, stride, padding, dilation))


def get_deconv_output_size(
    input_size: _Sizes, kernel_size: _Sizes, stride: _Sizes, padding: _Sizes, dilation: _Sizes, output_padding: _Sizes
) -> list[int]:
    return list(transposed_shape(input_size, kernel_size, stride, padding, dilation, output_padding))
