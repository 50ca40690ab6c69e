"""A kernel's view of its arguments: arrays of any strides and byte order, and bits in any convention.

What changes the code (type, direction, bit order) is a layout, fixed at compile time. Addresses, sizes and
strides are read from the NumPy array object when the kernel runs.
"""

from __future__ import annotations

import operator
from functools import cache, reduce
from typing import NamedTuple

import numpy as np

from oddmul.arrays import BFLOAT16
from oddmul.cpu.staging import (
    BYTE,
    INDEX,
    LINE,
    Index,
    Pointer,
    Value,
    branches,
    call,
    ceiling,
    constant,
    function,
    index,
    least,
    local,
    loop,
    target,
    when,
    where,
)
from oddmul.cpu.vector import concatenate, first_lanes, load_first, load_transposed, split, store_first, unsigned
from oddmul.packed import Packed

# NumPy's binary interface: after Python's object header come the data, the rank, the sizes and the strides.
_DATA, _SHAPE, _STRIDES = (object.__basicsize__ // 8 + field for field in (0, 2, 3))


class Layout(NamedTuple):
    dtype: np.dtype
    ndim: int  # two or more; the last two are the matrix
    rows_dense: bool  # neighbours in a row are neighbours in memory
    columns_dense: bool  # likewise for columns, if not for rows


class BitLayout(NamedTuple):
    words: Layout
    transposed: bool
    big: bool
    flipped: bool


_layout, _bit_layout = cache(Layout), cache(BitLayout)  # quicker to look up than to make, and then to compare


def layout(array: np.ndarray) -> Layout:
    size, strides = array.itemsize, array.strides
    dense = strides[-1] == size or array.shape[-1] <= 1
    return _layout(array.dtype, len(strides), dense, not dense and strides[-2] == size)


def bit_layout(bits: Packed) -> BitLayout:
    return _bit_layout(layout(bits.words), bits.transposed, bits.big, bits.flipped)


class Arguments:
    """Hands out what was given to `threads.run`, in order: the arrays, then the integers."""

    def __init__(self) -> None:
        self.task, self._taken = function().task, 1  # after the word that `cancelled` reads

    def integers(self, count: int) -> list[Value]:
        self._taken += count
        return [function().arguments[i] for i in range(self._taken - count, self._taken)]

    def integer(self) -> Value:
        return self.integers(1)[0]

    def pointer(self, dtype: np.dtype) -> Pointer:
        """The start of a contiguous array."""
        return Pointer.at(Pointer.at(self.integer(), INDEX)[_DATA], dtype)

    def matrix(self, form: Layout) -> Matrix:
        array = Pointer.at(self.integer(), INDEX)
        shape, strides = ([Pointer.at(array[at], INDEX)[i] for i in range(form.ndim)] for at in (_SHAPE, _STRIDES))
        return Matrix(form, Pointer.at(array[_DATA], BYTE), shape, strides)

    def span(self, size: Value, count: Value) -> tuple[Value, Value]:
        """This task's range of `count` items, cut as `threads.share` said."""
        return self.task * size, least((self.task + 1) * size, count)


class Matrix:
    """A matrix of numbers, or a batch of them. Booleans load as bytes, and 16-bit floats as float32."""

    def __init__(self, form: Layout, data: Pointer, shape: list[Value], strides: list[Value]) -> None:
        self.layout, self.data, self.shape, self.strides = form, data, shape, strides
        self.rows, self.columns = shape[-2:]
        dtype = form.dtype.newbyteorder("=")
        ordinary = dtype.kind in "iu" or (dtype.kind == "f" and dtype.itemsize > 2 and form.dtype.isnative)
        self.stored = dtype if ordinary else unsigned(dtype)

    @property
    def members(self) -> Value:
        return reduce(operator.mul, self.shape[:-2], index(1))

    def member(self, number: Value) -> Matrix:
        """One matrix of the batch, counted in C order."""
        data = self.data
        for size, stride in zip(self.shape[-3::-1], self.strides[-3::-1]):
            data, number = data + number % size * stride, number // size
        return Matrix(self.layout._replace(ndim=2), data, self.shape[-2:], self.strides[-2:])

    def at(self, i: Index, j: Index) -> Pointer:
        size = self.stored.itemsize
        down = size if self.layout.columns_dense else self.strides[-2]
        across = size if self.layout.rows_dense else self.strides[-1]
        return (self.data + (index(i) * down + index(j) * across)).view(self.stored)

    def load(self, i: Index, j: Index, lanes: int, count: Value | None = None) -> Value:
        """`lanes` elements of row i from column j on; or only `count` of them, and then zeros."""
        if self.layout.rows_dense:
            at = self.at(i, j)
            return self.decode(at.load(lanes) if count is None else load_first(at, lanes, count))
        columns = [j + (lane if count is None else least(count - 1, lane)) for lane in range(lanes)]
        empty = constant(0, self.stored, lanes)
        vector = reduce(lambda x, lane: x.with_lane(lane, self.at(i, columns[lane]).load()), range(lanes), empty)
        return self.decode(vector if count is None else where(first_lanes(count, lanes), vector, 0))

    def store(self, i: Index, j: Index, vector: Value, count: Value | None = None) -> None:
        vector = self._swapped(vector.view(self.stored))
        if not self.layout.rows_dense:
            spare = local(self.stored, len(vector))
            spare.store(vector)
            for lane in loop(0, len(vector) if count is None else count):
                self.at(i, j + lane).store(spare[lane])
        elif count is None:
            self.at(i, j).store(vector)
        else:
            store_first(self.at(i, j), vector, count)

    def decode(self, stored: Value) -> Value:
        stored, dtype = self._swapped(stored), self.layout.dtype.newbyteorder("=")
        if dtype == BFLOAT16:
            return (stored.astype("uint32") << 16).view("float32")
        if dtype == np.float16:
            return _widen_half(stored)
        return least(stored, 1) if dtype.kind == "b" else stored.view(dtype)

    def _swapped(self, stored: Value) -> Value:
        return stored if self.layout.dtype.isnative else call("llvm.bswap", stored)


def _widen_half(bits: Value) -> Value:
    if (instruction := target().widens_halves) and len(bits) % 8 == 0:
        return concatenate([call(instruction, part, result="float32") for part in split(bits, 8)])
    wide = bits.astype("int32")
    size = wide & 0x7FFF
    normal = (size << 13) + where(size >= 0x7C00, size.filled(224 << 23), 112 << 23)
    tiny = (size.astype("float32") * 2.0**-24).view("int32")
    return (where(size < 0x400, tiny, normal) | ((wide & 0x8000) << 16)).view("float32")


def to_half(x: Value, dtype: np.dtype) -> Value:
    """The bits of float32 values as float16 or bfloat16, in integer arithmetic, which every target has."""
    bits = x.view("uint32")
    if dtype == BFLOAT16:
        return where(x != x, 0x7FC0, _rounded_off(bits, 16)).astype("uint16")
    size = (bits & 0x7FFFFFFF).view("float32")
    normal = least(_rounded_off(size.view("uint32") - (112 << 23), 13), 0x7C00)
    tiny = (size + 0.5).view("uint32") & 0x7FF  # beside 0.5, float32's last place is float16's smallest number
    return (where(x != x, 0x7E00, where(size < 2.0**-14, tiny, normal)) | ((bits >> 16) & 0x8000)).astype("uint16")


def _rounded_off(bits: Value, count: int) -> Value:
    """Without the last `count` bits, to the nearest, and to even at a tie."""
    return (bits + ((1 << count - 1) - 1) + ((bits >> count) & 1)) >> count


class Bits:
    """The lines of a `Packed`, which load and store as bytes with the lowest bit first. Positions count bits."""

    def __init__(self, form: BitLayout, words: Matrix, rows: Value, columns: Value) -> None:
        self.layout, self.words = form, words
        self.lines, self.bits = (columns, rows) if form.transposed else (rows, columns)
        self._word_bits = 8 * words.stored.itemsize

    def at(self, line: Index, bit: Index) -> Pointer:
        return self.words.at(line, self._word(bit))

    def load(self, line: Index, bit: Index, size: int, count: Value | None = None) -> Value:
        """`size` bytes of a line; or only `count` bits, and then zeros."""
        octets = self.reorder(self.load_stored(line, bit, size, count))
        return octets if count is None else octets & first_bits(count, size)

    def load_stored(self, line: Index, bit: Index, size: int, count: Value | None = None) -> Value:
        """As `load`, but left in the stored bit order, and with rubbish after `count` bits."""
        return self._octets(self.words.load(line, self._word(bit), 8 * size // self._word_bits, self._words(count)))

    def _octets(self, words: Value) -> Value:
        return words.view(BYTE) ^ 0x80 if self.layout.flipped else words.view(BYTE)

    def load_across(self, line: Value, bit: Value, size: int, count: Value) -> list[Value]:
        """As `load`, for a segment's worth of lines at once, where a word's neighbours are those of the next lines."""
        first, last = self._word(bit), self._word(bit + count - 1)
        lines = load_transposed(lambda i: self.words.at(line, least(first + i, last)), 8 * size // self._word_bits)
        return [self.reorder(self._octets(self.words.decode(words))) & first_bits(count, size) for words in lines]

    def prefetch_group(self, line: Value, bit: Value, lines: int, size: int) -> None:
        """While `size` bytes at `bit` are read from each of these lines, start on as many that come later.

        Short lines that follow one another are one stream, which the processor does not read far enough ahead.
        """
        start = self.at(line + lines, 0).view(BYTE) + (bit >> 3) * lines
        for offset in range(0, lines * size, LINE):
            (start + (offset + target().ahead)).prefetch()

    def reorder(self, octets: Value) -> Value:
        """From the stored bit order to lowest first, or back."""
        if not self.layout.big:
            return octets
        return call("llvm.bitreverse", octets.view(self.words.stored)).view(BYTE)

    def store(self, line: Index, bit: Index, octets: Value, count: Value | None = None) -> None:
        """Store all of `octets`, or only `count` bits, leaving the rest of the last word as it was."""
        if count is not None:
            merged = local(BYTE, len(octets))
            merged.store(octets)
            with when(count % self._word_bits != 0):
                old = self.reorder(self.load_stored(line, bit, len(octets), count))
                merged.store(old ^ ((old ^ octets) & first_bits(count, len(octets))))
            octets = merged.load(len(octets))
        octets = self.reorder(octets)
        words = (octets ^ 0x80 if self.layout.flipped else octets).view(self.words.stored)
        self.words.store(line, self._word(bit), words, self._words(count))

    def store_clipped(self, line: Index, bit: Value, octets: Value) -> None:
        """Store as much of `octets` as lies within the line."""
        for whole in branches(self.bits - bit >= 8 * len(octets)):
            self.store(line, bit, octets, None if whole else self.bits - bit)

    def _word(self, bit: Index) -> Value:
        return index(bit) >> (self._word_bits.bit_length() - 1)

    def _words(self, count: Value | None) -> Value | None:
        return None if count is None else ceiling(count, self._word_bits)


def first_bits(count: Value, size: int) -> Value:
    """`size` bytes whose first `count` bits are set."""
    whole, lanes = (count >> 3).astype("int8"), constant(range(size), "int8")
    partial = ((index(1) << (count & 7)) - 1).astype(BYTE)
    return where(lanes < whole, constant(255, BYTE), where(lanes == whole, partial, 0))
