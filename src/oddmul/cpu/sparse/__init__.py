"""Sparse convolution: finding which rows meet (`keys`, `rulebooks`), and combining them (`products`, `channels`).

`gpu.sparse` offers the same names.
"""

from oddmul.cpu.sparse.choices import column_sums, correlate, fold, multiply, unfold
from oddmul.cpu.sparse.keys import extent, unique
from oddmul.cpu.sparse.operands import converted
from oddmul.cpu.sparse.points import cells, deal, gather
from oddmul.cpu.sparse.rulebooks import from_lists, identity, reverse, spread, submanifold

__all__ = [
    "cells",
    "column_sums",
    "converted",
    "correlate",
    "deal",
    "extent",
    "fold",
    "from_lists",
    "gather",
    "identity",
    "multiply",
    "reverse",
    "spread",
    "submanifold",
    "unfold",
    "unique",
]
