"""Linear algebra over GF(2), the integers modulo 2."""

from typing import Any

from oddmul.bits import BitMatrix, product

__all__ = ["matmul"]


def matmul(a: Any, b: Any, *, out: BitMatrix | None = None, progress: bool = False) -> BitMatrix:
    """The XOR of ANDs: `a @ b % 2`.

    Args:
        a, b: Each a `BitMatrix`, or an array, tensor or sparse array of 0 and 1. Vectors act as in `np.matmul`.
        out: A `BitMatrix` to write into.
        progress: Show a progress bar.
    """
    return product.matmul("xor", a, b, out, "auto", progress)
