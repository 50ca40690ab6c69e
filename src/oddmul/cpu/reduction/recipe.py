"""What the planner tells the reduction loop: a recipe when it is compiled, and a table when it runs."""

from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from oddmul.monoid import Monoid

LEAF = 8  # steps that are joined as a tree in registers
COORDINATES = 4  # those before the offsets, in each list of a table


class Spacing(Enum):
    """Where an array keeps the elements of neighbouring lanes."""

    DENSE = "side by side"
    SAME = "in one place"
    TURNED = "apart, but each beside the element for its next step"
    APART = "anywhere"


class Access(NamedTuple):
    dtype: np.dtype
    spacing: Spacing


class Vector(NamedTuple):
    """What the lanes hold: `width` neighbouring columns of each of `group` members."""

    group: int
    width: int
    stacked: bool = False  # a step takes `width` rows, laid end to end as one long row
    folded: bool = False  # those rows have one column, and the lanes are joined before they are written
    spare: int = 0  # lanes beyond each member's last column, which read a neighbour's elements and are not written

    @property
    def lanes(self) -> int:
        return self.group * self.width

    @property
    def step_rows(self) -> int:
        return self.width if self.stacked else 1

    def slot_bytes(self, monoid: Monoid) -> int:
        return self.lanes * sum(dtype.itemsize for dtype in monoid.state)

    def stack_bytes(self, monoid: Monoid) -> int:
        return max(128 << 10, 64 * self.slot_bytes(monoid))


class Recipe(NamedTuple):
    monoid: Monoid
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    vector: Vector
    position: np.dtype  # a type that holds every position
    one_across: bool  # one vector holds all the columns
    one_sweep: bool  # so there is no stack
    few_steps: int  # all the whole steps, if they make just one tree; else 0
    streamed: bool  # a tree takes one step from each of `LEAF` distant streams, which memory serves faster than one
    dealt: bool  # rows are too short for that, so slots take turns among `LEAF` streams of members
    prefetched: tuple[int, ...]  # with neither: the inputs of which a sweep reads one run of memory


class Cuts(NamedTuple):
    """The head of a table. Lists of coordinates follow it.

    A list holds a member, a column, a row and a sweep, and then an offset for each input, for the position and for
    each output. First come the origin, and the strides of members, columns and rows. Then come the axes that count
    units and those that count sweeps, fastest first, each as its size and its strides.
    """

    members: Any
    columns: Any
    rows: Any
    period: Any  # if rows are stacked, the columns in each
    stream_rows: Any
    stream_members: Any
    sweep_rows: Any  # of each stream
    sweeps: Any
    run_shift: Any  # the slots go onto the stack after 2 ** run_shift sweeps
    panel_members: Any
    panel_columns: Any
    chunk_sweeps: Any
    units: Any
    unit_axes: Any
    sweep_axes: Any
    ahead: Any  # how many elements ahead to prefetch
    pace: Any  # the elements that a step reads, rounded up
    zero: Any = 0
