"""Strassen-Winograd over GF(2): seven half-size products instead of eight."""

from oddmul.cpu import tables
from oddmul.cpu import target as targets
from oddmul.cpu.packing import combine
from oddmul.packed import Packed

_ALIGN = 512  # bits; halves start on a cache line, and so on a word of any size


def smallest() -> int:
    """The shortest side at which a level gains more than its additions cost."""
    return 32768 if targets.current().affine else 8192


def temporaries(m: int, n: int, k: int) -> int:
    """Bytes, for all levels together: three quarter-size matrices, then a quarter of that, and so on."""
    return (m * k + k * n + m * n) // 24 if min(m, n, k) >= smallest() else 0


def multiply(a: Packed, b: Packed, out: Packed) -> None:
    (m, k), n = a.shape, out.bits
    if min(m, n, k) < smallest():
        tables.multiply("xor", a, b, out)
        return
    mm, nn, kk = (size - size % (2 * _ALIGN) for size in (m, n, k))
    top, left = a.rows(0, mm), b.columns(0, nn)
    corner = out.rows(0, mm).columns(0, nn)
    _winograd(top.columns(0, kk), left.rows(0, kk), corner)
    if kk < k:
        tables.multiply("xor", top.columns(kk, k), left.rows(kk, k), corner, accumulate=True)
    if nn < n:
        tables.multiply("xor", top, b.columns(nn, n), out.rows(0, mm).columns(nn, n))
    if mm < m:
        tables.multiply("xor", a.rows(mm, m), b, out.rows(mm, m))


def _quarters(x: Packed) -> list[Packed]:
    rows, columns = (size // 2 for size in x.shape)
    return [x.rows(i, i + rows).columns(j, j + columns) for i in (0, rows) for j in (0, columns)]


def _winograd(a: Packed, b: Packed, c: Packed) -> None:
    """The quarters of `c` hold partial sums until their turn comes."""
    (a11, a12, a21, a22), (b11, b12, b21, b22), (c11, c12, c21, c22) = map(_quarters, (a, b, c))
    x, y, first = a11.empty_like(), b11.empty_like(), c11.empty_like()

    def add(out: Packed, *terms: Packed) -> Packed:
        return combine("xor", out, *terms)

    multiply(add(x, a11, a21), add(y, b12, b22), c21)
    multiply(add(x, a21, a22), add(y, b11, b12), c22)
    multiply(add(x, x, a11), add(y, y, b22), c12)
    multiply(add(x, x, a12), b22, c11)
    multiply(a11, b11, first)
    add(c21, c21, c12, first)
    add(c12, c12, first, c22, c11)
    add(c22, c22, c21)
    multiply(a22, add(y, y, b21), c11)
    add(c21, c21, c11)
    multiply(a12, b21, c11)
    add(c11, c11, first)
