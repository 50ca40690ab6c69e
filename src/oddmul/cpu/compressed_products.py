"""Choose how to compute a Boolean or GF(2) product with a compressed operand, which is packed only if that pays."""

from typing import Any, NamedTuple

import numpy as np

from oddmul.cpu import bit_products, compressed, tables
from oddmul.cpu.packing import by_rows, copy
from oddmul.packed import Compressed, Packed

Operand = Compressed | Packed
_SAMPLES = 256


class _Route(NamedTuple):
    seconds: float
    method: str  # "gather", "scatter" or "packed"
    flipped: bool = False  # compute the transpose of the product


def _listed_by_rows(x: Compressed) -> Compressed:
    if not x.transposed:
        return x
    import scipy.sparse

    rows = scipy.sparse.csc_array((np.ones(x.ones, bool), x.columns[: x.ones], x.starts), x.shape).tocsr()
    return Compressed(rows.indptr, rows.indices, x.shape[1])


def _packed(x: Operand) -> Packed:
    return compressed.pack(x) if isinstance(x, Compressed) else x


def _packing(x: Operand) -> float:
    """Seconds; or infinity if the packed form would take too much memory."""
    if isinstance(x, Packed):
        return 0
    fits = x.shape[0] * x.shape[1] // 8 <= max(bit_products.TEMPORARY_BYTES // 2, x.columns.nbytes)
    return compressed.pack_seconds(x) if fits else np.inf


def _turning(x: Operand, packs: bool = False) -> float:
    """Seconds to have it by rows: in its own form, or else packed."""
    if isinstance(x, Compressed) and not packs:
        return x.transposed * (60e-6 + 8e-9 * x.ones + 3e-9 * x.bits)
    return _packing(x) + x.transposed * x.shape[0] * (x.shape[1] + 64) / bit_products.TURN_RATE


def _scattering(a: Operand, b: Compressed) -> float:
    (m, k), n = a.shape, b.shape[1]
    picked = a.ones if isinstance(a, Compressed) else m * k * bit_products.density(a)
    length = b.ones / k
    if isinstance(a, Compressed) and picked > 16 * _SAMPLES and not (a.transposed or b.transposed):
        rows = a.columns[a.starts[0] : a.starts[-1] : a.ones // _SAMPLES]  # a graph's long rows are picked most often
        length = (b.starts[1:][rows] - b.starts[rows]).sum() / len(rows)
    return compressed.scatter_seconds(m, n, picked, picked * length) + isinstance(a, Packed) * m * k / 64e9


def _choose(operation: str, a: Operand, b: Operand, method: str) -> _Route:
    (m, k), n = a.shape, b.shape[1]
    packing = _packing(a) + _packing(b)
    routes = [_Route(packing + tables.estimate(operation, m, n, k), "packed")] if method == "auto" else []
    for flipped, left, right in (False, a, b), (True, b.T, a.T):
        if isinstance(left, Compressed):
            seconds = compressed.gather_seconds(left.shape[0], right.shape[1], left.ones)
            routes.append(_Route(seconds + _turning(left) + _turning(right, packs=True), "gather", flipped))
        if isinstance(right, Compressed):
            turning = _turning(left) + _turning(right)
            if not routes or turning < min(routes).seconds:  # only then is it worth sampling
                routes.append(_Route(turning + _scattering(left, right), "scatter", flipped))
    return min(routes)


def _part(other: int) -> int:
    """How much of one axis makes a temporary that is small enough, if the other axis is this long."""
    return max(1, 2 * bit_products.TEMPORARY_BYTES // (64 * other)) * 64


def _compute(operation: str, method: str, a: Any, b: Any, out: Packed | None) -> Packed:
    (m, k), n = a.shape, b.shape[1]
    if method == "gather" and isinstance(b, Packed) and not compressed.can_gather(b) and n > _part(k):
        a, out, width = _listed_by_rows(a), out or Packed.empty(m, n), _part(k)
        for j in range(0, n, width):
            _compute(operation, method, a, b.columns(j, j + width), out.columns(j, j + width))
        return out
    a = _listed_by_rows(a) if isinstance(a, Compressed) else a
    if method == "scatter":
        b = _listed_by_rows(b)
    elif not compressed.can_gather(b := by_rows(_packed(b))):
        b = copy(Packed.empty(k, n), b)

    def product(left: Any) -> Packed:
        if isinstance(b, Packed):
            return compressed.gather(operation, left, b)
        left = by_rows(left) if isinstance(left, Packed) else left
        return compressed.scatter(operation, left, b, _scattering(left, b))

    height = _part(max(n, k * a.transposed))
    if out is None and (m <= height or not a.transposed):
        return product(a)
    out = out or Packed.empty(m, n)
    for i in range(0, m, height):
        copy(out.rows(i, i + height), product(a.rows(i, i + height)))
    return out


def multiply(operation: str, a: Operand, b: Operand, out: Packed | None = None, method: str = "auto") -> Packed:
    """As `bit_products.multiply`. For "xor", no entry may be repeated."""
    (m, k), n = a.shape, b.shape[1]
    if not (m and n and k):
        return bit_products.multiply(operation, Packed.zeros(m, 0), Packed.zeros(0, n), out)
    route = _Route(0, "packed") if method == "four_russians" else _choose(operation, a, b, method)
    if route.method == "packed":
        return bit_products.multiply(operation, _packed(a), _packed(b), out, method)
    if route.flipped:
        return _compute(operation, route.method, b.T, a.T, out and out.T).T
    return _compute(operation, route.method, a, b, out)
