"""The checks that Boolean and GF(2) products share."""

from typing import Any

import numpy as np

from oddmul import arrays, cpu, spill
from oddmul.bits import backends
from oddmul.bits.matrix import BitMatrix, as_bits, gpu_of, wrap
from oddmul.cpu import bit_products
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
    tensor, destination = a._tensor or b._tensor, None if out is None else _checked_out(out, shape)
    if (tensor or out is not None) and gpu_of(a=a, b=b, out=out):
        from oddmul.gpu import counts

        result = counts.multiply(operation, left, right)
    else:
        if destination and any(spill.may_share_memory(destination.words, x.words) for x in (left, right)):
            rows, columns = destination.shape
            destination = Packed(spill.empty((rows, (columns + 7) // 8), np.uint8, destination.words), columns)
        with cpu.running(progress, a.shape[-1] * left.shape[0] * right.shape[1], tensor):
            result = bit_products.multiply(operation, left, right, destination, method)
    if out is None:
        return wrap(result, len(shape), tensor)
    if result.words is not out._packed.words:
        backends.copy(out._packed, result)
    return out


def _checked_out(out: Any, shape: tuple[int, ...]) -> Packed:
    if not isinstance(out, BitMatrix):
        raise TypeError(f"out is a {type(out).__name__}; pass a BitMatrix, such as BitMatrix.from_packed(buffer, ...)")
    if out._stray:
        raise ValueError(
            "out was copied when it was indexed, so its matrix would never see the result; "
            "pass a slice of whole lines, or one that starts at a multiple of 64 bits"
        )
    words = out._packed.words
    if out._packed.device:
        arrays.require_shape(out.shape, shape)
        arrays.require_distinct(words.shape, words.stride(), 1)
    else:
        arrays.require_writable(words, out.shape, shape)
    return out._packed
