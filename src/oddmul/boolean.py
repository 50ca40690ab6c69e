"""Products in Boolean algebra."""

from typing import Any

from oddmul.bits import BitMatrix, product

__all__ = ["matmul"]


def matmul(a: Any, b: Any, *, out: BitMatrix | None = None, method: str = "auto", progress: bool = False) -> BitMatrix:
    """The OR of ANDs: whether some k has both `a[i, k]` and `b[k, j]`.

    Args:
        a, b: Each a `BitMatrix`, or an array, tensor or sparse array of 0 and 1. Vectors act as in `np.matmul`.
        out: A `BitMatrix` to write into.
        method: "four_russians", whose time does not depend on density; "rows", which ORs the rows that set bits
            name; or "auto", to choose from the shapes and a sample of the densities.
        progress: Show a progress bar.
    """
    return product.matmul("or", a, b, out, method, progress)
