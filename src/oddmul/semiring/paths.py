"""All-pairs best paths, by recursion on the product."""

import numbers
from typing import Any

import numpy as np

from oddmul import arrays, cpu
from oddmul.cpu import predecessors, relaxation
from oddmul.semiring.definition import Semiring, require_semiring
from oddmul.semiring.product import matmul

_SQUARED = 64  # up to this size, a few squarings take fewer calls than halving
_SQUARED_ON_GPU = 512


def _edges(a: Any, over: Semiring, no_edge: Any) -> Any:
    """A new dense matrix, with `over.zero` where there is no edge. It is a tensor only on a GPU."""
    if arrays.wants_gradients(a):
        raise ValueError("a requires gradients, which closure does not give; pass a.detach()")
    sparse, tensor = arrays.is_sparse(a), arrays.is_tensor(a)
    a = a if sparse or tensor else arrays.to_numpy(a, "a")
    given = arrays.dtype_of(a, "a") if tensor else a.dtype.newbyteorder("=")
    if a.ndim != 2 or a.shape[0] != a.shape[1]:
        raise ValueError(f"a has shape {tuple(a.shape)}; a graph is a square matrix")
    if no_edge is not None and not isinstance(no_edge, numbers.Real):
        raise TypeError(f"no_edge is {no_edge!r}; pass the number that marks a missing edge, such as 0 or np.inf")
    taken = np.dtype(np.float64) if given.kind in "bu" or given.itemsize < 4 else given
    dtype = over._for_dtypes(taken, taken)[0].result
    zero = over._number_in("zero", dtype).item()
    if sparse:
        entries = a.tocoo(copy=True)
        entries.sum_duplicates()
        edges = np.full(a.shape, zero, dtype)
        edges[entries.row, entries.col] = values = entries.data
        places = entries.row, entries.col
    else:
        values = a.detach() if tensor else a
        edges = a.new_empty(a.shape, dtype=arrays.torch_dtype(dtype)) if tensor else np.empty(a.shape, dtype)
        edges[...] = values
        if no_edge is None and zero != 0 and _count(zeros := edges == 0) > _count(zeros.diagonal()):
            raise ValueError(
                "a has zeros off its diagonal; pass no_edge=0 if they mean no edge, as in SciPy, "
                f"or no_edge={over.zero} if they are edges of weight 0"
            )
    if no_edge is not None and (mark := _mark(no_edge, given)) is not None:
        absent = values != values if mark != mark else values == mark
        edges[tuple(x[absent] for x in places) if sparse else absent] = zero
    return edges if arrays.on_gpu(edges) else arrays.to_numpy(edges, "a")


def _count(marks: Any) -> Any:
    return marks.count_nonzero() if arrays.is_tensor(marks) else np.count_nonzero(marks)


def _mark(number: Any, dtype: np.dtype) -> float | None:
    """As one of Python's numbers, which a comparison rounds to `dtype`; or None if no entry can equal it."""
    if dtype.kind not in "biu":
        return float(number)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return int(number) if low <= number <= high and not number % 1 else None


def _check_weights(edges: Any, over: Semiring, zero: np.generic) -> None:
    """The laws of a semiring hold for all weights if they hold for the extremes."""
    extremes = np.array([[edges.min().item(), edges.max().item()]], zero.dtype)
    for weight, blocked in zip(extremes[0], matmul(np.array([[zero]]), extremes, over)[0]):
        if weight != weight:
            raise ValueError("a holds NaN; pass no_edge=np.nan if that means no edge")
        if blocked != zero or over.add(zero, weight) != weight:
            raise ValueError(
                f"a holds {weight}, which is not a weight in this semiring: its zero, {zero}, would matter"
            )


def _added(x: Any, y: Any, over: Semiring, one: np.generic) -> Any:
    """On a GPU, an operator runs only in a product: here that of each pair with two ones."""
    if not arrays.on_gpu(x):
        return over.add(x, y)
    pairs = x.new_empty((*x.shape, 2))
    pairs[..., 0], pairs[..., 1] = x, y
    return matmul(pairs, x.new_full((2,), one.item()), over)


def _diagonal(square: Any) -> Any:
    """A view that can be written to."""
    return square.diagonal() if arrays.on_gpu(square) else np.einsum("ii->i", square)


def _close(paths: Any, over: Semiring, one: np.generic, first: int) -> None:
    """Kleene's algorithm, in place, on a square whose diagonal has had the empty path added."""
    n = len(paths)
    if n <= (_SQUARED_ON_GPU if arrays.on_gpu(paths) else _SQUARED):
        power = paths
        for _ in range((n - 1).bit_length()):
            power = matmul(power, power, over)
        if (power.diagonal() == one.item()).all():
            paths[...] = power
            return
        if n == 1:  # no earlier node has such a cycle, so this node is on it and does not merely reach it
            raise ValueError(
                f"node {first} is on a cycle that improves any path, as a negative one does, so none is best"
            )
    half = n // 2
    a, b, c, d = paths[:half, :half], paths[:half, half:], paths[half:, :half], paths[half:, half:]
    for pivot, across, down, other, start in (a, b, c, d, first), (d, c, b, a, first + half):
        _close(pivot, over, one, start)
        across[...], down[...] = matmul(pivot, across, over), matmul(down, pivot, over)
        other[...] = _added(other, matmul(down, across, over), over, one)
    _diagonal(a)[...] = one.item()  # rounding may have moved it


def _by_products(paths: Any, over: Semiring, one: np.generic) -> Any:
    _diagonal(paths)[...] = _added(paths.diagonal(), one.item(), over, one)
    _close(paths, over, one, 0)
    return paths


@arrays.untraced
def closure(
    a: Any, over: Semiring, no_edge: Any = None, return_predecessors: bool = False, *, progress: bool = False
) -> Any:
    """The value of the best path from each node to each other, the empty path included, or `over.zero` if none.

    Args:
        a: A square matrix of edge weights. In a sparse one, absent entries are no edge and stored zeros are edges.
            Booleans, unsigned integers and types under 32 bits are taken as float64.
        over: A semiring with a `one`, in which adding a number to itself changes nothing.
        no_edge: The value that marks a missing edge, besides `over.zero`. It is required if a dense `a` has zeros
            off its diagonal.
        return_predecessors: Also return, as int32, the node before j on a best path from i, or -9999 if none.
            A GPU does not give them.
        progress: Show a progress bar, on the CPU.
    """
    require_semiring(over)
    if over.one is None:
        raise ValueError("over has no `one`, the value of the empty path; pass one= when making it")
    if return_predecessors and arrays.on_gpu(a):
        raise ValueError(f'a is on {a.device}, and predecessors have no GPU kernel; move it with .to("cpu")')
    edges = _edges(a, over, no_edge)
    dtype = arrays.to_dtype(edges.dtype)
    algebra, slots = over._for_dtypes(dtype, dtype)
    zero, one = over._number_in("zero", dtype), over._number_in("one", dtype)
    if over.add(one, one) != one:
        raise ValueError("over adds paths up instead of choosing among them, so its closure is not a best path")
    if return_predecessors and not algebra.selection:
        raise ValueError(
            "return_predecessors needs a sum that picks one term; over.add must be np.minimum or np.maximum"
        )
    if len(edges):
        _check_weights(edges, over, zero)
    if arrays.on_gpu(edges):
        return _by_products(edges, over, one) if len(edges) else edges
    paths, trees, tensor = edges, np.empty(edges.shape, np.int32), arrays.is_tensor(a)
    if len(edges):
        with cpu.running(progress, len(edges) ** 3 * (1 + return_predecessors), tensor):
            if (paths := relaxation.closure(algebra, slots, edges, one)) is None:
                paths = _by_products(edges.copy() if return_predecessors else edges, over, one)
            if return_predecessors:
                trees = predecessors.trees(algebra, slots, edges, paths, one)
    paths = arrays.outward(paths, tensor)
    return (paths, arrays.outward(trees, tensor)) if return_predecessors else paths
