"""One direction of a rulebook, as the CPU's kernels read it."""

from typing import NamedTuple

import numpy as np

BLOCK = 512  # target rows that one thread owns


class Pairs(NamedTuple):
    """Pairs of a source row and a target row, grouped by kernel offset and by block of target rows.

    Whoever owns a block sees all that is added to it, so nothing needs a lock. A target may come twice in one
    group. The order within a group is the order of the additions. Groups may lie in any order, with gaps between.
    """

    rows: np.ndarray  # (pairs, 2), int32 or int64: source and target
    groups: np.ndarray  # (offsets, blocks, 2), int64: where each group starts and stops in `rows`

    @property
    def device(self) -> None:
        return None

    @property
    def size(self) -> int:
        return int(np.diff(self.groups).sum())

    @property
    def work(self) -> int:
        """What a kernel reports in all."""
        return len(self.rows)

    def mirrored(self) -> "Pairs":
        """With the offsets in reverse order."""
        return Pairs(self.rows, self.groups[::-1].copy())

    def listed(self, offsets: slice = slice(None)) -> np.ndarray:
        """The rows of some offsets' groups, without the gaps."""
        starts, stops = self.groups[offsets].reshape(-1, 2).T
        sizes = stops - starts
        return self.rows[np.repeat(stops - np.cumsum(sizes), sizes) + np.arange(sizes.sum())]

    def by_offset(self) -> list[np.ndarray]:
        return [self.listed(slice(offset, offset + 1)) for offset in range(len(self.groups))]


class Identity(Pairs):
    """One offset, at which each row is paired with itself."""
