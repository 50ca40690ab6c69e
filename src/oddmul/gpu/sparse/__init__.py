"""Sparse convolution: finding which rows meet (`keys`, `rulebooks`), and combining them (`products`, `channels`).

`cpu.sparse` offers the same names. Sums have one owner and a fixed order, so nothing needs an atomic float.
"""

from oddmul.gpu.sparse.channels import fold
from oddmul.gpu.sparse.choices import column_sums, correlate, multiply, unfold
from oddmul.gpu.sparse.keys import extent, unique
from oddmul.gpu.sparse.operands import converted
from oddmul.gpu.sparse.points import cells, deal, gather
from oddmul.gpu.sparse.rulebooks import from_lists, identity, reverse, spread, submanifold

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
