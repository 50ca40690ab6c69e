"""The checks that Boolean and GF(2) products share."""

from typing import Any

import numpy as np

from oddmul import arrays, cpu, spill
from oddmul.bits.matrix import BitMatrix, as_bits, wrap
from oddmul.cpu import bit_products, packing
from oddmul.packed import Packed

_METHODS = ("auto", "four_russians", "rows")


@arrays.untraced
def matmul(operation: str, a: Any, b: Any, out: BitMatrix | None, method: str, progress: bool) -> BitMatrix:
    if method not in _METHODS:
        raise ValueError(f"method is {method!r}; choose one of {', '.join(map(repr, _METHODS))}")
    a, b = as_bits(a, "a"), as_bits(b, "b")
    shape = arrays.product_shape(a.shape, b.shape)
    left, right = a._packed, b._packed if b._ndim == 2 else b._packed.T
    if b._ndim == 1:  # a vector is held as a row, so compute the transpose
        left, right = right.T, left.T
    destination = None
    if out is not None:
        if not isinstance(out, BitMatrix):
            raise TypeError(
                f"out is a {type(out).__name__}; pass a BitMatrix, such as BitMatrix.from_packed(buffer, ...)"
            )
        arrays.require_writable(out._packed.words, out.shape, shape)
        destination = out._packed
        if any(np.may_share_memory(destination.words, x.words) for x in (left, right)):
            rows, columns = destination.shape
            destination = Packed(spill.empty((rows, (columns + 7) // 8), np.uint8, destination.words), columns)
    tensor = a._tensor or b._tensor
    with cpu.running(progress, a.shape[-1] * left.shape[0] * right.shape[1], tensor):
        result = bit_products.multiply(operation, left, right, destination, method)
        if out is not None and destination is not out._packed:
            packing.copy(out._packed, result)
    return wrap(result, len(shape), tensor) if out is None else out
