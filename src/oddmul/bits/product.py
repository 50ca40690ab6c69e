"""The checks that Boolean and GF(2) products share."""

from typing import Any

import numpy as np

from oddmul import arrays, cpu, spill
from oddmul.bits import backends, reading
from oddmul.bits.matrix import BitMatrix, as_bits, gpu_of, wrap
from oddmul.cpu import bit_products, compressed_products
from oddmul.packed import Packed

_METHODS = ("auto", "four_russians", "rows")


@arrays.untraced
def matmul(operation: str, a: Any, b: Any, out: BitMatrix | None, method: str, progress: bool) -> BitMatrix:
    if method not in _METHODS:
        raise ValueError(f"method is {method!r}; choose one of {', '.join(map(repr, _METHODS))}")
    (a, left), (b, right) = _operand(a, "a", operation), _operand(b, "b", operation)
    shape, held = arrays.product_shape(a.shape, b.shape), [x for x in (a, b) if isinstance(x, BitMatrix)]
    if b.ndim == 1:  # a vector is held as a row, so compute the transpose
        left, right = right, left.T
    tensor, destination = any(x._tensor for x in held), None if out is None else _checked_out(out, shape)
    if (tensor or out is not None) and gpu_of(a=a, b=b, out=out):
        from oddmul.gpu import counts

        result = counts.multiply(operation, left, right)
    else:
        if destination and any(spill.may_share_memory(destination.words, x._packed.words) for x in held):
            rows, columns = destination.shape
            destination = Packed(spill.empty((rows, (columns + 7) // 8), np.uint8, destination.words), columns)
        with cpu.running(progress, a.shape[-1] * left.shape[0] * right.shape[1], tensor):
            multiply = bit_products.multiply if len(held) == 2 else compressed_products.multiply
            result = multiply(operation, left, right, destination, method)
    if out is None:
        return wrap(result, len(shape), tensor)
    if result.words is not out._packed.words:
        backends.copy(out._packed, result)
    return out


def _operand(x: Any, name: str, operation: str) -> tuple[Any, Any]:
    """A `BitMatrix` and its `Packed`, or a sparse array and its `Compressed`."""
    if not isinstance(x, BitMatrix) and arrays.is_sparse(x):
        return x, reading.read_sparse(x, name, distinct=operation == "xor")
    bits = as_bits(x, name)
    return bits, bits._packed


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
