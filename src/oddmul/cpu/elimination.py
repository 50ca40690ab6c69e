"""Gaussian elimination over GF(2), a panel of columns at a time, so that nearly all the work is products.

`panel` finds rows that span the panel. One product then reduces them in full, and another clears the panel from
all the other rows.
"""

from typing import NamedTuple

import numpy as np

from oddmul.cpu import bit_products, tables, threads
from oddmul.cpu.compile import kernel
from oddmul.cpu.panel import reduce_panel
from oddmul.packed import Packed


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


def _forward(matrix: Packed, limit: int) -> list[_Block]:
    """Clear each panel below its pivots."""
    (m, n), blocks, top, column = matrix.shape, list[_Block](), 0, 0
    width = 256 if n <= 256 else 512  # one block of K for the products
    tracked = n > width or limit < n
    code, result = kernel(reduce_panel, width, tracked), np.empty((width, width // 8), np.uint8)
    while top < m and column < limit:
        pivots = np.empty(width, np.int64)
        count = threads.run(code, (matrix.words, result, pivots), (top, column, limit, n), seconds=(m - top) * 7e-8)
        if not count:
            break
        start = int(pivots[0]) // width * width
        blocks.append(block := _Block(top, start, pivots[:count]))
        top, column = top + count, start + width
        rest = min(column, -(-limit // 64) * 64)
        if rest < n:
            rows, below = matrix.rows(block.top, top).columns(rest, n), matrix.rows(top, m)
            tables.multiply("xor", Packed(result[:count], count), rows, reduced := rows.empty_like())
            rows.words[...] = reduced.words
            if top < m:
                bit_products.add_product(block.multipliers(below), reduced, below.columns(rest, n))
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
            multipliers = block.multipliers(above)  # the product is about to clear them
            multipliers = Packed(multipliers.words.copy(), multipliers.bits)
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
