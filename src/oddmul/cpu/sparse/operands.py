"""A kernel's view of grouped pairs, and of feature rows whose length is fixed at compile time."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator

import numpy as np

from oddmul.arrays import BFLOAT16, from_bfloat16, to_numpy
from oddmul.cpu.staging import BYTE, INDEX, LINE, Index, Pointer, Value, index, loop, target
from oddmul.cpu.views import Arguments, Layout, Matrix, to_half

_UNROLLED = 8  # vectors of a row


def sum_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype("float64" if dtype.itemsize == 8 else "float32")


def converted(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A contiguous array of `dtype`."""
    if array.dtype != dtype:
        if array.dtype == BFLOAT16:
            array = from_bfloat16(array)
        if dtype == BFLOAT16:  # which only a tensor brings
            array = to_numpy(sys.modules["torch"].tensor(np.ascontiguousarray(array)).bfloat16(), "array")
    return np.asarray(array, dtype, order="C")


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array that starts on a cache line, so that a short row is not fetched as two."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + LINE, BYTE)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % LINE)


def odd_lines(count: int, dtype: np.dtype) -> int:
    """A pitch for rows of `count` elements that spreads them over all the sets of a cache."""
    size = count * dtype.itemsize
    return count if size < 4 * LINE else (-(-size // LINE) | 1) * LINE // dtype.itemsize


class Groups:
    """Takes a `Pairs` from the arguments."""

    def __init__(self, arguments: Arguments, dtype: np.dtype) -> None:
        rows, table = (arguments.matrix(Layout(*x, True, False)) for x in [(dtype, 2), (INDEX, 3)])
        self._rows, self.count = rows.data.view(dtype), rows.rows
        self._table, (self.offsets, self.blocks, _) = table.data.view(INDEX), table.shape

    def bounds(self, offset: Value, block: Value) -> Pointer:
        """Where a group's start and stop are kept."""
        return self._table + 2 * (offset * self.blocks + block)

    def span(self, offset: Value, block: Value) -> tuple[Value, Value]:
        bounds = self.bounds(offset, block)
        return bounds[0], bounds[1]

    def source(self, pair: Value) -> Value:
        return index(self._rows[2 * pair])

    def target(self, pair: Value) -> Value:
        return index(self._rows[2 * pair + 1])

    def put(self, pair: Value, source: Index, target: Value) -> None:
        self._rows[2 * pair] = index(source).astype(self._rows.dtype)
        self._rows[2 * pair + 1] = target.astype(self._rows.dtype)


class Rows:
    """Takes a contiguous matrix from the arguments. Its vectors load and store in the type that sums have."""

    def __init__(self, arguments: Arguments, dtype: np.dtype, channels: int) -> None:
        given = arguments.matrix(Layout(dtype, 2, True, False))
        strides = [index(channels * dtype.itemsize), index(dtype.itemsize)]
        self._matrix = Matrix(given.layout, given.data, given.shape, strides)
        self.at, self.count, self.channels, self.dtype = self._matrix.at, given.rows, channels, dtype
        self.lanes = target().lanes(sum_dtype(dtype).itemsize)

    def vectors(self, channels: int | None = None) -> Iterator[tuple[Index, int]]:
        """The position and length of each vector in so many channels, or in a whole row."""
        whole, rest = divmod(self.channels if channels is None else channels, self.lanes)
        looped = 0 if whole <= _UNROLLED else whole - whole % _UNROLLED
        for first in loop(0, looped * self.lanes, _UNROLLED * self.lanes) if looped else ():
            yield from ((first + i * self.lanes, self.lanes) for i in range(_UNROLLED))
        yield from ((i * self.lanes, self.lanes) for i in range(looped, whole))
        if rest:
            yield whole * self.lanes, rest

    def load(self, row: Index, channel: Index, count: int) -> Value:
        """`count` elements, and then zeros."""
        stored = self.at(row, channel).load(count)
        if count < self.lanes:
            stored = stored.shuffle([min(lane, count) for lane in range(self.lanes)], stored.filled(0))
        return self._matrix.decode(stored)

    def store(self, row: Index, channel: Index, vector: Value, count: int) -> None:
        if self.dtype.itemsize == 2:
            vector = to_half(vector, self.dtype)
        self.at(row, channel).store(vector.shuffle(range(count)))
