"""Products and closures in Boolean algebra."""

from typing import Any

from oddmul import arrays, cpu
from oddmul.bits import BitMatrix, product, reading
from oddmul.bits.matrix import as_bits, wrap
from oddmul.cpu import reachability

__all__ = ["closure", "matmul"]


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


@arrays.untraced
def closure(a: Any, reflexive: bool = False, *, progress: bool = False) -> BitMatrix:
    """Whether a path of one or more edges leads from i to j, or of none too if `reflexive`.

    `a` is a square matrix, given as for `matmul`, in which `a[i, j]` is an edge from i to j.
    """
    a = a if arrays.is_sparse(a) else as_bits(a, "a")
    if a.ndim != 2 or a.shape[0] != a.shape[1]:
        raise ValueError(f"a has shape {a.shape}; a graph is a square matrix")
    if not isinstance(a, BitMatrix):
        edges = reading.read_sparse(a, "a")
        with cpu.running(progress, edges.bits):
            return wrap(reachability.close(edges, bool(reflexive)), 2, False)
    if a._packed.device:
        from oddmul.gpu import counts

        return wrap(counts.closure(a._packed, bool(reflexive)), 2, True)
    with cpu.running(progress, len(a), a._tensor):
        return wrap(reachability.close(a._packed, bool(reflexive)), 2, a._tensor)
