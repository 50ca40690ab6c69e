"""Linear algebra over GF(2), the integers modulo 2."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from oddmul import arrays, cpu
from oddmul.bits import BitMatrix, product
from oddmul.bits.matrix import as_bits, require_host, wrap
from oddmul.cpu import elimination, packing
from oddmul.packed import Packed

__all__ = ["inv", "matmul", "nullspace", "rank", "rref", "solve"]


def matmul(a: Any, b: Any, *, out: BitMatrix | None = None, progress: bool = False) -> BitMatrix:
    """The XOR of ANDs: `a @ b % 2`.

    Args:
        a, b: Each a `BitMatrix`, or an array, tensor or sparse array of 0 and 1. Vectors act as in `np.matmul`.
        out: A `BitMatrix` to write into.
        progress: Show a progress bar.
    """
    return product.matmul("xor", a, b, out, "auto", progress)


def _matrix(a: Any) -> BitMatrix:
    bits = as_bits(a, "a")
    if bits.ndim != 2:
        raise ValueError(f"a has shape {bits.shape}; pass a matrix")
    require_host(bits, "a")
    return bits


def _running(a: BitMatrix, progress: bool) -> AbstractContextManager:
    short, long = sorted(a.shape)
    return cpu.running(progress, short * short * (3 * long - short) // 6, a._tensor)


def _reduced(a: BitMatrix) -> tuple[Packed, np.ndarray]:
    work = packing.copy(Packed.empty(*a.shape), a._packed)
    pivots = elimination.reduce(work, work.bits)
    work.words[len(pivots) :] = 0
    return work, pivots


@arrays.untraced
def rank(a: Any, *, progress: bool = False) -> int:
    """The number of independent rows."""
    a = _matrix(a)
    tall = a._packed.T if a.shape[1] > 4 * a.shape[0] > 256 else a._packed  # each panel of columns has a fixed cost
    with _running(a, progress):
        return elimination.rank(packing.copy(Packed.empty(*tall.shape), tall))


@arrays.untraced
def rref(a: Any, *, progress: bool = False) -> tuple[BitMatrix, Any]:
    """The reduced row echelon form, in the shape of `a`, and its pivot columns in ascending order."""
    a = _matrix(a)
    with _running(a, progress):
        work, pivots = _reduced(a)
    return wrap(work, 2, a._tensor), arrays.outward(pivots, a._tensor)


@arrays.untraced
def nullspace(a: Any, *, progress: bool = False) -> BitMatrix:
    """A basis, one vector a row, of the x with `a @ x = 0`. Each has a single 1 among the columns with no pivot."""
    a = _matrix(a)
    with _running(a, progress):
        work, pivots = _reduced(a)
        free = np.delete(np.arange(work.bits), pivots)
        columns = elimination.ones_at(free, np.arange(len(free)), work.bits, len(free))
        dependent = wrap(work, 2, False)[: len(pivots), free]._packed
        columns.words[pivots] = packing.copy(Packed.empty(*dependent.shape), dependent).words
        return wrap(packing.by_rows(columns.T), 2, a._tensor)


def _solve(a: BitMatrix, b: Packed, progress: bool, failure: str) -> Packed:
    """Reduce `a` and `b` side by side."""
    (m, n), start = a.shape, -(-a.shape[1] // 64) * 64
    work = Packed.zeros(m, start + b.shape[1])
    sides, solution = work.columns(start, work.bits), Packed.zeros(n, b.shape[1])
    with _running(a, progress):
        packing.copy(work.columns(0, n), a._packed)
        packing.copy(sides, b)
        pivots = elimination.reduce(work, n)
    if packing.count_ones(sides.rows(len(pivots), m)):
        raise np.linalg.LinAlgError(f"a has shape {a.shape} and rank {len(pivots)}, and {failure}")
    solution.words[pivots] = sides.words[: len(pivots)]
    return solution


@arrays.untraced
def solve(a: Any, b: Any, *, progress: bool = False) -> BitMatrix:
    """An x with `a @ x = b`, for `a` of any shape and a vector or matrix `b`. Free variables are 0.

    Raises `np.linalg.LinAlgError` if there is none.
    """
    a, b = _matrix(a), as_bits(b, "b")
    require_host(b, "b")
    if b.shape[:1] != a.shape[:1]:
        raise ValueError(f"a has shape {a.shape} and b has shape {b.shape}; they must have as many rows")
    solution = _solve(a, b._packed if b.ndim == 2 else b._packed.T, progress, "b is not a sum of its columns")
    return wrap(solution if b.ndim == 2 else packing.by_rows(solution.T), b.ndim, a._tensor or b._tensor)


@arrays.untraced
def inv(a: Any, *, progress: bool = False) -> BitMatrix:
    """The inverse. Raises `np.linalg.LinAlgError` if `a` is singular or not square."""
    a = _matrix(a)
    n = a.shape[0]
    if a.shape != (n, n):
        raise np.linalg.LinAlgError(f"a has shape {a.shape}; only a square matrix has an inverse, but see solve")
    return wrap(
        _solve(a, elimination.ones_at(np.arange(n), np.arange(n), n, n), progress, "it is singular"), 2, a._tensor
    )
