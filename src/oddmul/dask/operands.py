"""What users pass, as Dask arrays of numbers or of packed bits, and how those are cut into blocks."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.utils import parse_bytes

from oddmul import arrays, tiling
from oddmul.bits.matrix import BitMatrix, as_bits
from oddmul.dask import graphs
from oddmul.dask.graphs import Chunks


def as_array(x: Any, name: str) -> da.Array:
    if isinstance(x, Bits | BitMatrix):
        raise TypeError(f"{name} holds packed bits; pass an array of numbers")
    if not dask.is_dask_collection(x):
        if (x := arrays.to_numpy(x, name)).dtype == arrays.BFLOAT16:
            raise TypeError(f"{name} has dtype bfloat16, which a Dask array cannot hold; pass {name}.float()")
        return da.from_array(x, -1)
    x = da.asarray(x)
    arrays.to_numpy(np.empty(0, x.dtype), name)
    if any(map(math.isnan, x.shape)):
        raise ValueError(f"{name} has chunks of unknown size; call {name}.compute_chunk_sizes() first")
    return x


def aligned(chunks: Chunks, align: int) -> Chunks:
    """With each cut moved back to a multiple of `align`, and no empty chunk unless all are."""
    size = sum(chunks)
    edges = {0, size, *(edge - edge % align for edge in itertools.accumulate(chunks) if edge < size)}
    return tuple(stop - start for start, stop in itertools.pairwise(sorted(edges))) or (0,)


def _limit(max_bytes: int | None) -> int:
    chosen = parse_bytes(dask.config.get("array.chunk-size")) if max_bytes is None else max_bytes
    return arrays.to_integer(chosen, "max_bytes", 1)


def fitted_batch(batch: list[Chunks], member_bytes: int, max_bytes: int | None) -> list[Chunks]:
    """Chunks for the axes of a batch, cut further until the members in a block fit together, or are only one."""
    room, result = max(1, _limit(max_bytes) // member_bytes), []
    for sizes in reversed(batch):
        tile = tiling.Cuts(room)
        result.append(tuple(piece for size in aligned(sizes, 1) for piece in _within(size, tile)))
        room //= max(*result[-1], 1)
    return result[::-1]


def fitted(
    chunks: tuple[Chunks, ...], aligns: tuple[int, ...], itemsize: tuple[float, float, float], max_bytes: int | None
) -> list[Chunks]:
    """Chunks for M, N and K: these, aligned, and cut further where a block of the product would be too large."""
    chunks = tuple(map(aligned, chunks, aligns))
    (m, n, k), alignment = map(max, chunks), dict(zip(("align_m", "align_n", "align_k"), aligns))
    plan = tiling.plan(m, n, k, max_bytes=_limit(max_bytes), itemsize=itemsize, **alignment)
    return [tuple(piece for size in sizes for piece in _within(size, cuts)) for sizes, cuts in zip(chunks, plan)]


def _within(size: int, tile: tiling.Cuts) -> Chunks:
    return tiling.plan(size, 1, 1, max_m=max(tile.largest, 1), align_m=tile.align).m.sizes


class Form(NamedTuple):
    """How blocks of words are to be read."""

    bitorder: str = "little"
    offset: int | None = None
    transposed: bool = False  # a row of words is a column of the matrix

    def read(self, words: np.ndarray, rows: int, columns: int) -> BitMatrix:
        nbits = rows if self.transposed else columns
        lines = BitMatrix.from_packed(words, bitorder=self.bitorder, nbits=nbits, offset=self.offset)
        return lines.T if self.transposed else lines


@dataclass(frozen=True, eq=False, repr=False)
class Bits:
    """A matrix or vector of bits in a Dask array of packed words. Make one with `from_packed`."""

    words: da.Array  # two dimensions; a vector is one row
    nbits: int
    ndim: int
    form: Form

    def _turned(self, pair: tuple) -> tuple:
        return pair[::-1] if self.form.transposed else pair

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.nbits,) if self.ndim == 1 else self._turned((len(self.words), self.nbits))

    @property
    def T(self) -> Bits:
        return replace(self, form=self.form._replace(transposed=not self.form.transposed)) if self.ndim == 2 else self

    def __repr__(self) -> str:
        return f"<Bits of shape {self.shape}, in {self.words.npartitions} blocks>"

    @property
    def aligns(self) -> tuple[int, int]:
        """Rows and columns may be cut at multiples of these."""
        return self._turned((1, 8 * self.words.itemsize))

    @property
    def chunks(self) -> tuple[Chunks, Chunks]:
        lines, words = self.words.chunks
        edges = [0, *(min(8 * self.words.itemsize * edge, self.nbits) for edge in itertools.accumulate(words))]
        return self._turned((lines, tuple(stop - start for start, stop in itertools.pairwise(edges))))

    def cut(self, rows: Chunks, columns: Chunks, axes: str) -> tuple[da.Array, graphs.Axes]:
        """As an input to `graphs.blockwise`, in which `axes` name the rows and the columns."""
        lines, bits = self._turned((rows, columns))
        words = self.words.rechunk((lines, word_counts(bits, 8 * self.words.itemsize)))
        return graphs.shared(words), self._turned(tuple(axes))


def word_counts(bits: Chunks, size: int = 8) -> Chunks:
    return tuple(-(-count // size) for count in bits)


def from_packed(data: Any, *, bitorder: str, nbits: int | None = None, offset: int | None = None) -> Bits:
    """Read a Dask array of packed bytes or words as bits, for `matmul` and `nearest`, without computing it.

    The options are those of `BitMatrix.from_packed`.
    """
    words = as_array(data, "data")
    likeness = np.broadcast_to(np.zeros((), words.dtype), words.shape)
    shape = BitMatrix.from_packed(likeness, bitorder=bitorder, nbits=nbits, offset=offset).shape
    (used,) = word_counts(shape[-1:], 8 * words.itemsize)
    return Bits(da.atleast_2d(words)[:, :used], shape[-1], len(shape), Form(bitorder, offset))


def _pack(name: str, rule: str, values: Any) -> np.ndarray:
    return np.asarray(as_bits(values, f"a block of {name}", rule).to_packed(bitorder="little"))


def as_packed(x: Any, name: str, rule: str = "bits") -> Bits:
    """Values are packed where they lie, a block at a time, so that only bits go on from there."""
    if isinstance(x, Bits):
        return x
    if not dask.is_dask_collection(x):
        x = as_bits(x, name, rule)
        if not x.ndim:
            raise ValueError(f"{name} is a scalar; pass a vector or a matrix")
        lines = x.T if x._packed.transposed else x  # turning bits is work for the workers
        bits = from_packed(_pack(name, rule, lines), bitorder="little", nbits=lines.shape[-1])
        return bits if lines is x else bits.T
    values = as_array(x, name)
    if values.ndim not in (1, 2):
        raise ValueError(f"{name} has shape {values.shape}; bits come as a matrix or a vector, so reshape it")
    as_bits(np.empty(0, values.dtype), name, rule)
    matrix = da.atleast_2d(values)
    rows, columns = aligned(matrix.chunks[0], 1), aligned(matrix.chunks[1], 8)
    chunks, blocks = {"i": rows, "j": word_counts(columns)}, (matrix.rechunk((rows, columns)), "ij")
    words = graphs.blockwise("pack", partial(_pack, name, rule), np.uint8, chunks, blocks)
    return Bits(words, values.shape[-1], values.ndim, Form())
