"""Products on Dask arrays: one task for each tile, then a tree that adds the tiles along K."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from oddmul import arrays, binary, boolean, gf2, semiring
from oddmul.bits import BitMatrix
from oddmul.dask import graphs, operands
from oddmul.dask.operands import Form
from oddmul.semiring import Semiring

_BIT_ALGEBRAS: dict[str, tuple[Callable[..., Any], np.ufunc]] = {
    "binary": (binary.matmul, np.add),
    "boolean": (boolean.matmul, np.bitwise_or),
    "gf2": (gf2.matmul, np.bitwise_xor),
}


def matmul(a: Any, b: Any, over: Semiring | str, *, max_bytes: int | None = None) -> da.Array:
    """`a @ b` in an algebra, as a lazy Dask array of values.

    Args:
        a, b: Dask arrays in any chunks, or whatever the product in one process takes. Bits may also come from
            `from_packed`.
        over: A `Semiring`; "binary", for ±1, which gives int32; or "boolean" or "gf2", which give uint8.
        max_bytes: Chunks are cut further until no block of an operand or of the result is larger.
            By default it is Dask's `array.chunk-size`.
    """
    if isinstance(over, Semiring):
        return _over_numbers(operands.as_array(a, "a"), operands.as_array(b, "b"), over, max_bytes)
    if not isinstance(over, str) or over not in _BIT_ALGEBRAS:
        fault = ValueError if isinstance(over, str) else TypeError
        raise fault(f'over is {over!r}; pass a Semiring, "binary", "boolean" or "gf2"')
    rule = "units" if over == "binary" else "bits"
    return _over_bits(operands.as_packed(a, "a", rule), operands.as_packed(b, "b", rule), over, max_bytes)


def _add(add: Callable[..., Any], blocks: list[np.ndarray]) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(functools.reduce(add, blocks), blocks[0].dtype)


def _sum_over_k(tiles: da.Array, add: Callable[..., Any]) -> da.Array:
    """Each tile has K as a first axis, of size 1."""
    return graphs.tree(partial(_add, add), tiles, (0,))[0]


def _without_vector_axes(result: da.Array, a: int, b: int) -> da.Array:
    return result[..., 0 if a == 1 else slice(None), 0 if b == 1 else slice(None)]


def _number_tile(over: Semiring, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return semiring.matmul(a, b, over)[None]


def _over_numbers(a: da.Array, b: da.Array, over: Semiring, max_bytes: int | None) -> da.Array:
    shape, ranks = arrays.product_shape(a.shape, b.shape), (a.ndim, b.ndim)
    zero = semiring.matmul(np.empty(0, a.dtype), np.empty(0, b.dtype), over)
    if not (a.size and b.size):
        return da.full(shape, zero, dtype=zero.dtype, chunks="auto" if math.prod(shape) else -1)
    a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    a, b = a[(None,) * (b.ndim - a.ndim)], b[(None,) * (a.ndim - b.ndim)]
    # Where both operands run along an axis, the one in more chunks has its way.
    batch = [max(pair, key=lambda sizes: (sum(sizes), len(sizes))) for pair in zip(a.chunks[:-2], b.chunks[:-2])]
    given = a.chunks[-2], b.chunks[-1], max(a.chunks[-1], b.chunks[-2], key=len)
    m, n, k = operands.fitted(given, (1, 1, 1), (a.itemsize, b.itemsize, zero.itemsize), max_bytes)
    member_bytes = max(
        x.itemsize * max(rows) * max(columns) for x, rows, columns in ((a, m, k), (b, k, n), (zero, m, n))
    )
    batch = operands.fitted_batch(batch, member_bytes, max_bytes)
    left, right = ([sizes if length > 1 else (1,) for sizes, length in zip(batch, x.shape)] for x in (a, b))
    members = [f"batch{axis}" for axis in range(len(batch))]
    tiles = graphs.blockwise(
        "semiring",
        partial(_number_tile, over),
        zero.dtype,
        {"k": (1,) * len(k), **dict(zip(members, batch)), "m": m, "n": n},
        (graphs.shared(a.rechunk((*left, m, k))), [*members, "m", "k"]),
        (graphs.shared(b.rechunk((*right, k, n))), [*members, "k", "n"]),
    )
    return _without_vector_axes(_sum_over_k(tiles, over.add), *ranks)


def _bit_tile(over: str, forms: tuple[Form, Form], a: np.ndarray, b: np.ndarray, *sizes: np.ndarray) -> np.ndarray:
    m, n, k = (size.item() for size in sizes)
    result = _BIT_ALGEBRAS[over][0](forms[0].read(a, m, k), forms[1].read(b, k, n))
    return (result.to_packed(bitorder="little") if isinstance(result, BitMatrix) else result)[None]


def _unpack(words: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return Form().read(words, len(words), columns.item()).to_dense()


def _over_bits(a: operands.Bits, b: operands.Bits, over: str, max_bytes: int | None) -> da.Array:
    shape, ranks, depth = arrays.product_shape(a.shape, b.shape), (a.ndim, b.ndim), a.shape[-1]
    dtype = np.dtype(np.int32 if over == "binary" else np.uint8)
    if over == "binary" and depth >= 2**31:
        raise ValueError(f"a has {depth} columns, so its sums may not fit in int32; multiply it in parts")
    if 0 in (*a.shape, *b.shape):
        return da.zeros(shape, dtype=dtype, chunks="auto" if math.prod(shape) else -1)
    b = replace(b, ndim=2).T if b.ndim == 1 else b
    given = a.chunks[0], b.chunks[1], max(a.chunks[1], b.chunks[0], key=len)
    aligns = a.aligns[0], b.aligns[1], max(a.aligns[1], b.aligns[0])
    m, n, k = operands.fitted(given, aligns, (1 / 8, 1 / 8, dtype.itemsize), max_bytes)
    tiles = graphs.blockwise(
        over,
        partial(_bit_tile, over, (a.form, b.form)),
        dtype,
        {"k": (1,) * len(k), "m": m, "n": n if over == "binary" else operands.word_counts(n)},
        a.cut(m, k, "mk"),
        b.cut(k, n, "kn"),
        *map(graphs.numbers, (m, n, k), "mnk"),
    )
    result = _sum_over_k(tiles, _BIT_ALGEBRAS[over][1])
    if over != "binary":
        result = graphs.blockwise("unpack", _unpack, dtype, {"m": m, "n": n}, (result, "mn"), graphs.numbers(n, "n"))
    return _without_vector_axes(result, *ranks)
