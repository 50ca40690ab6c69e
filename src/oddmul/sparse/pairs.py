"""The form in which every back end receives one direction of a rulebook."""

from typing import NamedTuple

import numpy as np


class Pairs(NamedTuple):
    """Pairs of a source row and a target row, grouped by kernel offset and by block of 512 target rows.

    Whoever owns a block sees all that is added to it, so nothing needs a lock. A target may come twice in one
    group. The order within a group is the order of the additions. Groups may lie in any order, with gaps between.
    """

    rows: np.ndarray  # (pairs, 2), int32 or int64: source and target
    groups: np.ndarray  # (offsets, blocks, 2), int64: where each group starts and stops in `rows`

    def mirrored(self) -> "Pairs":
        """With the offsets in reverse order."""
        return Pairs(self.rows, self.groups[::-1].copy())

    def listed(self, offsets: slice = slice(None)) -> np.ndarray:
        """The rows of some offsets' groups, without the gaps."""
        starts, stops = self.groups[offsets].reshape(-1, 2).T
        sizes = stops - starts
        return self.rows[np.repeat(stops - np.cumsum(sizes), sizes) + np.arange(sizes.sum())]
