"""Gaussian elimination over GF(2), a panel of columns at a time, so that nearly all the work is products.

A small kernel reads rows of the panel until it has a basis for them, which for a dense matrix is almost at once.
Two products then reduce those rows in full, and clear the panel from all the others.
"""

from typing import NamedTuple

import numpy as np

from oddmul.cpu import bit_products, threads
from oddmul.cpu.compile import kernel
from oddmul.cpu.packing import copy
from oddmul.cpu.staging import (
    BYTE,
    INDEX,
    WORD,
    Pointer,
    Value,
    Variable,
    chunks,
    constant,
    index,
    least,
    loop,
    scratch,
    target,
    when,
)
from oddmul.cpu.vector import any_lane, concatenate, set_bits, trailing_zeros
from oddmul.cpu.views import Arguments, BitLayout, Bits, Layout
from oddmul.packed import Packed

_PLAIN = BitLayout(Layout(BYTE, 2, True, False), False, False, False)


class _Basis:
    """Fully reduced rows of a panel, each kept at the slot of its leading column.

    With `tracked`, a row goes on to say which of the rows that were accepted it is the sum of.
    """

    def __init__(self, width: int, tracked: bool) -> None:
        self.words, self.tracked = width // 64, tracked
        self.size = self.words * (1 + tracked)
        self.rows, self.current = scratch(WORD, width * self.size), scratch(WORD, self.size)
        self.leads, self.slots, self.hits = scratch(WORD, self.words), scratch(INDEX, width), scratch(INDEX, width + 1)
        self.leads.store(constant(0, WORD, self.words))
        self.count = Variable(0)

    def at(self, slot: Value) -> Pointer:
        return self.rows + slot * self.size

    def accepts(self, panel: Value) -> Value:
        """Add a row unless it is a sum of the others, and say whether it was new."""
        before = self.count.value
        with when(any_lane(panel)):
            row = Variable(concatenate([panel, panel.filled(0)]) if self.tracked else panel)
            self.current.store(panel & self.leads.load(self.words))
            for word in loop(0, self.words):
                for bit in set_bits(self.current[word]):
                    row.value ^= self.at(64 * word + bit).load(self.size)
            with when(any_lane(row.value.shuffle(range(self.words)))):
                self._insert(row.value)
        return self.count.value > before

    def _insert(self, row: Value) -> None:
        count, one = self.count.value, constant(1, WORD)
        self.current.store(row)
        if self.tracked:
            self.current[self.words + (count >> 6)] |= one << (count & 63).astype(WORD)
        word = Variable(0)
        for i in loop(1, self.words, until=lambda: self.current[word.value] != 0):
            word.value = i
        bit, row, hits = trailing_zeros(self.current[word.value]), self.current.load(self.size), Variable(0)
        for i in loop(0, count):  # listing the rows to clear takes no branch, which would be mispredicted
            self.hits[hits.value] = slot = self.slots[i]
            hits.value += index((self.at(slot)[word.value] >> bit) & 1)
        for i in loop(0, hits.value):
            other = self.at(self.hits[i])
            other.store(other.load(self.size) ^ row)
        self.slots[count] = slot = 64 * word.value + index(bit)
        self.at(slot).store(row)
        self.leads[word.value] |= one << bit
        self.count.value = count + 1


def _panel(width: int, tracked: bool) -> Value:
    """Find the first panel from `column` on that has ones below `top`, and move a basis of its rows up to `top`.

    It gives the rank, and writes the pivot columns. In their order, it also writes the reduced rows or, if
    `tracked`, the sums of the moved rows that make them.
    """
    arguments, size = Arguments(), target().vector_bytes
    words, result, pivots = arguments.matrix(_PLAIN.words), arguments.pointer(WORD), arguments.pointer(INDEX)
    top, column, limit, bits = arguments.integers(4)
    matrix, basis = Bits(_PLAIN, words, words.rows, bits), _Basis(width, tracked)
    for start in loop(column, limit, width, until=lambda: basis.count.value > 0):
        present = least(limit - start, width)
        for i in loop(top, words.rows, until=lambda: basis.count.value == present):  # noqa: B023
            matrix.at(i + 8, start).prefetch()
            place = top + basis.count.value
            with when(basis.accepts(matrix.load(i, start, width // 8, present).view(WORD)) & (place != i)):
                for j, count in chunks(start >> 3, words.columns, size):
                    first, second = (words.load(line, j, size, count) for line in (i, place))
                    words.store(i, j, second, count)
                    words.store(place, j, first, count)
        done = Variable(0)
        for word in loop(0, basis.words):
            for bit in set_bits(basis.leads[word]):
                row = basis.at(64 * word + bit) + basis.words * tracked
                (result + done.value * basis.words).store(row.load(basis.words))
                pivots[done.value] = start + 64 * word + bit
                done.value += 1
    return basis.count.value


class _Block(NamedTuple):
    """Rows that one panel gave. They are reduced among themselves, and rubbish lies to their left."""

    top: int
    start: int  # the panel's first column
    pivots: np.ndarray

    def multipliers(self, rows: Packed) -> Packed:
        """The pivot columns of other rows: a view if they are the panel's first."""
        count, span = len(self.pivots), int(self.pivots[-1]) + 1 - self.start
        panel = rows.columns(self.start, self.start + span)
        if span == count:
            return panel
        selection = ones_at(self.pivots - self.start, np.arange(count), span, count)
        return bit_products.multiply("xor", panel, selection, Packed.empty(len(panel.words), count))


def ones_at(rows: np.ndarray, columns: np.ndarray, *shape: int) -> Packed:
    """A matrix with at most one 1 in each row."""
    result = Packed.zeros(*shape)
    result.words[rows, columns >> 3] = 1 << (columns & 7)
    return result


def _width(m: int, n: int) -> int:
    """A panel's kernel takes the cube of its width, while wider panels make for quicker products."""
    return 512 if n <= 512 < 2 * n or min(m, n) > 6000 else 256


def _forward(matrix: Packed, limit: int) -> list[_Block]:
    """Clear each panel below its pivots."""
    (m, n), blocks, top, column = matrix.shape, list[_Block](), 0, 0
    width = _width(m, n)
    tracked = n > width or limit < n
    code, result = kernel(_panel, width, tracked), np.empty((width, width // 8), np.uint8)
    while top < m and column < limit:
        pivots = np.empty(width, np.int64)
        count = threads.run(code, (matrix.words, result, pivots), (top, column, limit, n))
        if not count:
            break
        start = int(pivots[0]) // width * width
        blocks.append(block := _Block(top, start, pivots[:count]))
        top, column = top + count, start + width
        if not tracked:
            matrix.words[:count] = result[:count, : matrix.words.shape[1]]
            break
        rows, below = matrix.rows(block.top, top).columns(start, n), matrix.rows(top, m)
        copy(rows, bit_products.multiply("xor", Packed(result[:count], count), rows, rows.empty_like()))
        rest = min(column, -(-limit // 64) * 64)
        if top < m and rest < n:
            bit_products.add_product(
                block.multipliers(below), rows.columns(rest - start, n - start), below.columns(rest, n)
            )
    return blocks


def _backward(matrix: Packed, blocks: list[_Block], pivots: np.ndarray) -> None:
    """Clear each panel above its pivots, and the rubbish to their left."""
    n = matrix.bits
    if len(blocks) == 1 and blocks[0].start == 0:
        return
    # Columns before the first that has no pivot will be those of the identity, and need no work.
    known = int(np.searchsorted(pivots - np.arange(len(pivots)), 1)) // 64 * 64
    for block in reversed(blocks):
        rows, first = matrix.rows(block.top, block.top + len(block.pivots)), max(known, block.start)
        rows.words[:, : block.start // 8] = 0
        if block.top and first < n:
            above = matrix.rows(0, block.top)
            multipliers = block.multipliers(above)
            multipliers = copy(multipliers.empty_like(), multipliers)  # they are about to be cleared
            bit_products.add_product(multipliers, rows.columns(first, n), above.columns(first, n))
    matrix.words[:known, : known // 8] = 0
    matrix.words[np.arange(known), np.arange(known) >> 3] = 1 << (np.arange(known) & 7)


def rank(matrix: Packed) -> int:
    """It spoils `matrix`, which is plain."""
    return sum(len(block.pivots) for block in _forward(matrix, matrix.bits))


def reduce(matrix: Packed, limit: int) -> np.ndarray:
    """Bring a plain matrix to reduced echelon form in place, and give the pivots, which come from before `limit`.

    Any further columns start on a 64-bit word, after zeros. Rows with no pivot hold rubbish before `limit`.
    """
    blocks = _forward(matrix, limit)
    pivots = np.concatenate([np.empty(0, np.int64), *(block.pivots for block in blocks)])
    _backward(matrix, blocks, pivots)
    return pivots
