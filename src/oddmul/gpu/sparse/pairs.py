"""One direction of a rulebook on a GPU. Each form of it that a kernel reads is built when it is first needed."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from oddmul.gpu.sparse.tiles import Tiles, tiled


class Table:
    """A pair is a source row (int32), and a cell (int64) that stands for `offset * rows + target row`.

    A cell may hold any number of pairs. They are added in the order given.
    """

    def __init__(self, cells: Tensor, sources: Tensor, offsets: int, rows: int, *, ordered: bool = False) -> None:
        self.listed, self.offsets, self.rows, self._ordered = (cells, sources), offsets, rows, ordered

    @property
    def ordered(self) -> tuple[Tensor, Tensor]:
        """The cells in ascending order, and their sources."""
        if not self._ordered:
            cells, sources = self.listed
            cells, order = cells.sort(stable=True)
            self.listed, self._ordered = (cells, sources[order]), True
        return self.listed

    def _firsts(self, step: int) -> Tensor:
        cells = self.ordered[0]
        return torch.searchsorted(cells, torch.arange(0, self.offsets * self.rows + 1, step, device=cells.device))

    @cached_property
    def starts(self) -> Tensor:
        """Where each cell's pairs start in `ordered`, and where the last ones stop."""
        return self._firsts(1)

    @cached_property
    def bounds(self) -> Tensor:
        """Likewise for each offset."""
        return self._firsts(self.rows)

    @cached_property
    def tiles(self) -> Tiles:
        return tiled(self.ordered[1], self._firsts(1), self.offsets, self.rows)  # `starts` is too large to keep


class Pairs(NamedTuple):
    table: Table
    mirror: int = 0  # the table's offset k stands for offset `abs(mirror - k)`

    @property
    def device(self) -> torch.device:
        return self.table.listed[0].device

    @property
    def size(self) -> int:
        return len(self.table.listed[0])

    @property
    def work(self) -> int:
        return self.size

    def mirrored(self) -> Pairs:
        """With the offsets in reverse order."""
        return Pairs(self.table, self.table.offsets - 1 - self.mirror)

    def by_offset(self) -> list[Tensor]:
        table, (cells, sources) = self.table, self.table.ordered
        rows = torch.stack([sources, (cells % max(table.rows, 1)).int()], 1)
        lists = rows.split(table.bounds.diff().tolist() if table.rows else [0] * table.offsets)
        return list(lists[::-1] if self.mirror else lists)
