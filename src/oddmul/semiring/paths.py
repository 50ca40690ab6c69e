"""All-pairs best paths, by recursion on the product."""

import numbers
from typing import Any

import numpy as np

from oddmul import arrays, cpu
from oddmul.cpu import predecessors, relaxation
from oddmul.semiring.definition import Semiring, require_semiring
from oddmul.semiring.product import matmul

_SQUARED = 64  # up to this size, a few squarings take fewer calls than halving


def _edges(a: Any, over: Semiring, no_edge: Any) -> np.ndarray:
    """A new dense matrix, with `over.zero` where there is no edge."""
    if arrays.wants_gradients(a):
        raise ValueError("a requires gradients, which closure does not give; pass a.detach()")
    sparse = arrays.is_sparse(a)
    if not sparse:
        tensor, a = a, arrays.to_numpy(a, "a")
        if a.dtype == arrays.BFLOAT16:
            a = arrays.to_numpy(tensor.double(), "a")
            no_edge = tensor.new_tensor(no_edge).item() if isinstance(no_edge, numbers.Real) else no_edge
    if a.ndim != 2 or a.shape[0] != a.shape[1]:
        raise ValueError(f"a has shape {a.shape}; a graph is a square matrix")
    if no_edge is not None and not isinstance(no_edge, numbers.Real):
        raise TypeError(f"no_edge is {no_edge!r}; pass the number that marks a missing edge, such as 0 or np.inf")
    given = np.dtype(np.float64) if a.dtype.kind in "bu" or a.dtype.itemsize < 4 else a.dtype.newbyteorder("=")
    dtype = over._for_dtypes(given, given)[0].result
    zero = over._number_in("zero", dtype)
    if sparse:
        entries = a.tocoo(copy=True)
        entries.sum_duplicates()
        edges = np.full(a.shape, zero)
        edges[entries.row, entries.col] = values = entries.data
        places = entries.row, entries.col
    else:
        edges, values = np.array(a, dtype, order="C"), a
        if no_edge is None and zero != 0 and np.count_nonzero(a == 0) > np.count_nonzero(a.diagonal() == 0):
            raise ValueError(
                "a has zeros off its diagonal; pass no_edge=0 if they mean no edge, as in SciPy, "
                f"or no_edge={over.zero} if they are edges of weight 0"
            )
    if no_edge is not None:
        absent = values != values if no_edge != no_edge else values == no_edge
        edges[tuple(x[absent] for x in places) if sparse else absent] = zero
    return edges


def _check_weights(edges: np.ndarray, over: Semiring) -> None:
    """The laws of a semiring hold for all weights if they hold for the extremes."""
    zero = over._number_in("zero", edges.dtype)
    for weight in edges.min(), edges.max():
        if weight != weight:
            raise ValueError("a holds NaN; pass no_edge=np.nan if that means no edge")
        if matmul([zero], [weight], over) != zero or over.add(zero, weight) != weight:
            raise ValueError(
                f"a holds {weight}, which is not a weight in this semiring: its zero, {zero}, would matter"
            )


def _close(paths: np.ndarray, over: Semiring, first: int) -> None:
    """Kleene's algorithm, in place, on a square whose diagonal has had the empty path added."""
    n, one = len(paths), over._number_in("one", paths.dtype)
    if n <= _SQUARED:
        power = paths
        for _ in range((n - 1).bit_length()):
            power = matmul(power, power, over)
        if (power.diagonal() == one).all():
            paths[...] = power
            return
        if n == 1:  # no earlier node has such a cycle, so this node is on it and does not merely reach it
            raise ValueError(
                f"node {first} is on a cycle that improves any path, as a negative one does, so none is best"
            )
    half = n // 2
    a, b, c, d = paths[:half, :half], paths[:half, half:], paths[half:, :half], paths[half:, half:]
    for pivot, across, down, other, start in (a, b, c, d, first), (d, c, b, a, first + half):
        _close(pivot, over, start)
        across[...], down[...] = matmul(pivot, across, over), matmul(down, pivot, over)
        other[...] = over.add(other, matmul(down, across, over))
    np.fill_diagonal(a, one)  # rounding may have moved it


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
        progress: Show a progress bar.
    """
    require_semiring(over)
    if over.one is None:
        raise ValueError("over has no `one`, the value of the empty path; pass one= when making it")
    edges = _edges(a, over, no_edge)
    algebra, slots = over._for_dtypes(edges.dtype, edges.dtype)
    one = over._number_in("one", edges.dtype)
    if over.add(one, one) != one:
        raise ValueError("over adds paths up instead of choosing among them, so its closure is not a best path")
    if return_predecessors and not algebra.selection:
        raise ValueError(
            "return_predecessors needs a sum that picks one term; over.add must be np.minimum or np.maximum"
        )
    paths, trees = edges, np.empty(edges.shape, np.int32)
    tensor = arrays.is_tensor(a)
    if len(paths):
        _check_weights(edges, over)
        with cpu.running(progress, len(paths) ** 3 * (1 + return_predecessors), tensor):
            found = relaxation.closure(algebra, slots, edges, one)
            paths = found if found is not None else edges.copy() if return_predecessors else edges
            if found is None:
                np.fill_diagonal(paths, over.add(paths.diagonal(), one))
                _close(paths, over, 0)
            if return_predecessors:
                trees = predecessors.trees(algebra, slots, edges, paths, one)
    paths = arrays.outward(paths, tensor)
    return (paths, arrays.outward(trees, tensor)) if return_predecessors else paths
