"""Choose how to compute a Boolean or GF(2) product, and turn operands the way that the method needs them."""

from typing import NamedTuple

from oddmul.cpu import bit_dots, rows, strassen, tables
from oddmul.cpu.packing import by_rows, combine, copy, count_ones
from oddmul.packed import Packed

TEMPORARY_BYTES = 1 << 27  # the most that turned copies, or Strassen's sums, may take
TURN_RATE = 50e9  # bits a second
_SMALL = 512  # up to this size, choosing would take longer than it could save
_SAMPLE_SECONDS = 10e-6
_SAMPLE_BITS = 1 << 17


class _Route(NamedTuple):
    seconds: float
    method: str  # "tables", "rows" or "dots"
    flipped: bool  # compute the transpose of the product
    density: float = 0  # of the left operand, for "rows"


def density(bits: Packed) -> float:
    """From evenly spread lines. An odd step keeps it from falling in with a block structure."""
    words = bits.words[:: min(len(bits.words) * bits.bits // _SAMPLE_BITS, len(bits.words) // 64) | 1]
    return count_ones(Packed(words, *bits[1:])) / (len(words) * bits.bits)


def _choose(operation: str, a: Packed, b: Packed, out: Packed | None, method: str) -> _Route:
    (m, k), n = a.shape, b.shape[1]
    routes, sparse = [], []
    for flipped, left, right, height, width in (False, a, b, m, n), (True, b, a, n, m):
        by_columns = right.transposed != flipped
        turning = ((left.transposed != flipped) * height + by_columns * width) * k / TURN_RATE
        astray = out is not None and out.transposed != flipped
        if method != "rows" and not astray:
            routes.append(_Route(tables.estimate(operation, height, width, k) + turning, "tables", flipped))
        if method == "auto" and by_columns:
            routes.append(_Route(bit_dots.estimate(height, width, k), "dots", flipped))
        if method != "four_russians":
            fixed = turning + astray * m * n / TURN_RATE
            sparse.append((fixed + rows.estimate(height, width, k, 0), flipped, fixed, left, height, width))
    for at_best, flipped, fixed, left, height, width in sorted(sparse):
        if not routes or at_best + _SAMPLE_SECONDS < min(routes).seconds:  # only then is the density worth measuring
            share = density(left)
            routes.append(_Route(fixed + rows.estimate(height, width, k, share), "rows", flipped, share))
    return min(routes)


def _temporaries(operation: str, method: str, a: Packed, b: Packed, out: Packed) -> int:
    """Bytes."""
    (m, k), n = a.shape, b.shape[1]
    if method == "tables":
        return strassen.temporaries(m, n, k) if operation == "xor" else 0
    if method == "dots":
        return m * (a.transposed * k + n + 16) // 8
    return (a.transposed * m * (k + 8) + (b.transposed * k + _is_copied(b, out) * m) * (n + 8)) // 8


def _is_copied(b: Packed, out: Packed) -> bool:
    """Whether the row method cannot write straight to `out`."""
    return out.transposed or out.words.itemsize > (1 if b.transposed else b.words.itemsize)


def _compute(operation: str, route: _Route, a: Packed, b: Packed, out: Packed) -> None:
    if _temporaries(operation, route.method, a, b, out) > TEMPORARY_BYTES * 3 // 4:
        _halve(operation, route, a, b, out)
    elif route.method == "dots":
        copy(out, bit_dots.multiply(operation, by_rows(a), b))
    elif route.method == "rows":
        result = Packed.empty(*out.shape) if _is_copied(b, out) else out
        rows.multiply(operation, by_rows(a), by_rows(b), result, route.density)
        if result is not out:
            copy(out, result)
    elif operation == "xor":
        strassen.multiply(a, b, out)
    else:
        tables.multiply(operation, a, b, out)


def _halve(operation: str, route: _Route, a: Packed, b: Packed, out: Packed) -> None:
    (m, k), n = a.shape, b.shape[1]
    cut_k = k > max(m, n) and m * n <= TEMPORARY_BYTES // 16  # each such cut holds on to a spare result
    cut = -(-(k if cut_k else max(m, n)) // 128) * 64
    if cut_k:
        _compute(operation, route, a.columns(0, cut), b.rows(0, cut), out)
        _compute(operation, route, a.columns(cut, k), b.rows(cut, k), rest := out.empty_like())
        combine(operation, out, out, rest)
    elif m >= n:
        _compute(operation, route, a.rows(0, cut), b, out.rows(0, cut))
        _compute(operation, route, a.rows(cut, m), b, out.rows(cut, m))
    else:
        _compute(operation, route, a, b.columns(0, cut), out.columns(0, cut))
        _compute(operation, route, a, b.columns(cut, n), out.columns(cut, n))


def add_product(a: Packed, b: Packed, out: Packed) -> None:
    """`out ^= a @ b` over GF(2), for plain matrices with no size of 0."""
    (m, k), n = a.shape, out.bits
    dense = tables.estimate("xor", m, n, k)
    if dense > 10 * _SAMPLE_SECONDS and rows.estimate(m, n, k, share := density(a)) < dense:
        rows.multiply("xor", a, b, out, share, accumulate=True)
    else:
        tables.multiply("xor", a, b, out, accumulate=True)


def multiply(operation: str, a: Packed, b: Packed, out: Packed | None = None, method: str = "auto") -> Packed:
    """The product whose sum is "or" or "xor". Without `out`, it lies whichever way was quicker to compute."""
    (m, k), n = a.shape, b.shape[1]
    if not (m and n and k):
        return Packed.zeros(m, n) if out is None else copy(out, Packed.zeros(m, n))
    if out is None and method != "rows" and max(m, n, k) <= _SMALL:
        tables.multiply(operation, a, b, out := Packed.empty(m, n))
        return out
    route = _choose(operation, a, b, out, method)
    if route.flipped:
        out = Packed.empty(n, m).T if out is None else out
        _compute(operation, route, b.T, a.T, out.T)
    else:
        out = Packed.empty(m, n) if out is None else out
        _compute(operation, route, a, b, out)
    return out
