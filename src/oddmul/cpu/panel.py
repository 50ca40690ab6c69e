"""The small kernel of GF(2) elimination: a fully reduced basis for the rows of one panel of columns.

Rows join in batches, and a dense panel needs only the first. A batch is eliminated a byte of columns at a time, by
Four Russians: find that byte's pivots, then clear them from every row with two table lookups.
"""

import operator

from oddmul.cpu.staging import (
    BYTE,
    INDEX,
    Pointer,
    Value,
    Variable,
    cancelled,
    ceiling,
    chunks,
    constant,
    index,
    least,
    loop,
    repeat,
    scratch,
    target,
    when,
    where,
)
from oddmul.cpu.vector import any_lane, concatenate, fold_lanes, trailing_zeros
from oddmul.cpu.views import Arguments, BitLayout, Bits, Layout

_PLAIN = BitLayout(Layout(BYTE, 2, True, False), False, False, False)
_SPARE = 16  # so many more random rows than columns fail to span a panel once in 65,000 times
_LATER = 256  # spare rows in later batches, which a panel short of rank needs many of


class _Panel:
    """Working row i stands for row `top + i` of the matrix. The first `count` are the basis.

    With `tracked`, a working row goes on to say which of the matrix's first `count` rows it has had added to it.
    """

    def __init__(self, matrix: Bits, top: Value, width: int, tracked: bool) -> None:
        self.matrix, self.top, self.width, self.tracked = matrix, top, width, tracked
        self.size = width // 8 * (1 + tracked)
        self.rows, self.tables = scratch(BYTE, (width + _LATER + 1) * self.size), scratch(BYTE, 32 * self.size)
        self.none = width + _LATER  # a row of zeros, which stands in for missing pivots
        self.owners, self.count = scratch(INDEX, width), Variable(0)  # for each column, the row that it leads
        self.at(self.none).store(constant(0, BYTE, self.size))
        for column in loop(0, width):
            self.owners[column] = self.none

    def at(self, row: Value | int) -> Pointer:
        return self.rows + row * self.size

    def _swap(self, first: Value, second: Value, start: Value) -> None:
        words, size = self.matrix.words, target().vector_bytes
        with when(first != second):
            for j, count in chunks(start >> 3, words.columns, size):
                x, y = (words.load(self.top + i, j, size, count) for i in (first, second))
                words.store(self.top + first, j, y, count)
                words.store(self.top + second, j, x, count)

    def span(self, start: Value, columns: Value) -> None:
        """Take in the rows of the panel at `start` until they span it or run out."""
        read, height = Variable(0), self.matrix.lines - self.top
        with repeat(lambda: (read.value < height) & (self.count.value < columns) & ~cancelled()):
            before, end = self.count.value, Variable(self.count.value)
            stop = least(before + columns, self.width) + where(read.value == 0, _SPARE, _LATER)
            with repeat(lambda: (read.value < height) & (end.value < stop)):
                self.matrix.at(self.top + read.value + 8, start).prefetch()
                row = self.matrix.load(self.top + read.value, start, self.width // 8, columns)
                with when(any_lane(row)):
                    self._swap(end.value, read.value, start)
                    self.at(end.value).store(concatenate([row, row.filled(0)]) if self.tracked else row)
                    end.value += 1
                read.value += 1
            for byte in loop(0, ceiling(columns, 8) * index(end.value > self.count.value)):
                self._find_pivots(byte, end.value, start)
                self._clear(byte, where(self.count.value == before, before, 0), end.value)  # the old basis is reduced

    def _find_pivots(self, byte: Value, end: Value, start: Value) -> None:
        owners, bits = self.owners + 8 * byte, constant([1 << i for i in range(8)], BYTE)

        def pivot_bytes() -> Value:
            return concatenate([(self.at(owners[i]) + byte).load(1) for i in range(8)])

        leads = Variable(pivot_bytes())
        for i in loop(self.count.value, end, until=lambda: ~any_lane(leads.value == 0)):
            own = self.at(i)[byte]
            rest = own ^ fold_lanes(operator.xor, where(bits & own != 0, leads.value, 0))
            with when(rest != 0):
                place, lead = self.count.value, trailing_zeros(rest)
                self._swap(place, i, start)
                if self.tracked:
                    self.at(i)[self.width // 8 + (place >> 3)] |= constant(1, BYTE) << (place & 7).astype(BYTE)
                row = self.at(i).load(self.size)
                for bit in range(8):
                    row ^= self.at(where(own & (1 << bit) != 0, owners[bit], self.none)).load(self.size)
                self.at(i).store(self.at(place).load(self.size))
                self.at(place).store(row)
                for bit in range(7):  # a pivot with nothing to clear adds the row of zeros
                    pivot, hit = self.at(owners[bit]), (leads.value[bit] >> lead) & 1 != 0
                    pivot.store(pivot.load(self.size) ^ self.at(where(hit, place, self.none)).load(self.size))
                owners[lead], self.count.value = place, place + 1
                leads.value = pivot_bytes()

    def _clear(self, byte: Value, first: Value, end: Value) -> None:
        size, owners = self.size, self.owners + 8 * byte
        low, high = self.tables, self.tables + 16 * size
        for half in loop(0, 2):
            table = self.tables + half * (16 * size)
            table.store(constant(0, BYTE, size))
            for bit in loop(0, 4):
                pivot, filled = self.at(owners[4 * half + bit]).load(size), index(1) << bit
                for entry in loop(0, filled):
                    (table + (filled + entry) * size).store((table + entry * size).load(size) ^ pivot)
        for i in loop(first, end):
            own = index(self.at(i)[byte])
            self.at(i).store(
                self.at(i).load(size) ^ (low + (own & 15) * size).load(size) ^ (high + (own >> 4) * size).load(size)
            )
        for row in range(8):  # each pivot row has just cleared itself
            self.at(owners[row]).store(((low if row < 4 else high) + (size << row % 4)).load(size))


def reduce_panel(width: int, tracked: bool) -> Value:
    """Find the first panel from `column` on that has ones below `top`, and move a basis of its rows up to `top`.

    It gives the rank and writes the pivot columns. The moved rows' part of the panel becomes the reduced basis, in
    that order. If `tracked`, it also writes which sums of the moved rows made it.
    """
    arguments = Arguments()
    words, result, pivots = arguments.matrix(_PLAIN.words), arguments.pointer(BYTE), arguments.pointer(INDEX)
    top, column, limit, bits = arguments.integers(4)
    panel, size, done = _Panel(Bits(_PLAIN, words, words.rows, bits), top, width, tracked), width // 8, Variable(0)
    for start in loop(column, limit, width, until=lambda: done.value > 0):
        columns = least(limit - start, width)
        panel.span(start, columns)
        for j in loop(0, width, until=lambda: done.value == panel.count.value):
            with when(panel.owners[j] != panel.none):
                row = panel.at(panel.owners[j])
                panel.matrix.store(top + done.value, start, row.load(size), columns)
                if tracked:
                    (result + done.value * size).store((row + size).load(size))
                pivots[done.value] = start + j
                done.value += 1
    return done.value
