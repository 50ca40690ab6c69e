"""A reduction on given dtypes, as the plain data that back ends compile."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from oddmul.arrays import BFLOAT16
from oddmul.expression import Routine, Step

POSITION = COUNT = np.dtype(np.int64)


def widened(dtype: np.dtype) -> np.dtype:
    """The type in which an operator sees the elements of an array."""
    dtype = dtype.newbyteorder("=")
    return np.dtype(np.float32) if dtype in (BFLOAT16, np.float16) else dtype


def _unchanged(dtypes: tuple[np.dtype, ...]) -> Routine:
    return Routine(tuple(Step("input", (i,), dtype) for i, dtype in enumerate(dtypes)), tuple(range(len(dtypes))))


@dataclass(frozen=True, eq=False)
class Monoid:
    """Its constants travel apart from it, as slots. Make it with `monoid`, so that equal ones share their kernels."""

    init: Routine  # from nothing to a state
    read: Routine  # from an element of each array, and then the position, to a state
    combine: Routine  # from the parts of two states to a state
    write: Routine  # from a state, and then the count, to the results
    uses_position: bool
    # A quicker `read` and `combine` for fewer than 16 values. Their state is right if its last part is 0, and may then
    # be joined to an ordinary one.
    shortcut: tuple[Routine, ...] = ()

    @property
    def state(self) -> tuple[np.dtype, ...]:
        return self.init.dtypes

    def from_states(self) -> "Monoid":
        """The same, but reading arrays that hold the parts of states."""
        return monoid(self.init, _unchanged(self.state), self.combine, self.write, False, ())

    def to_states(self) -> "Monoid":
        """The same, but writing the parts of its states."""
        return monoid(self.init, self.read, self.combine, _unchanged(self.state), self.uses_position, self.shortcut)

    def from_nothing(self) -> "Monoid":
        """The same, but reading `init` whatever the element is: the reduction of an empty axis."""
        return monoid(self.init, self.init, self.combine, self.write, False, ())

    def __reduce__(self) -> tuple:
        return _restored, (self.init, self.read, self.combine, self.write, self.uses_position, self.shortcut)


def _restored(*fields: Any) -> Monoid:
    return monoid(*fields)


monoid = cache(Monoid)
