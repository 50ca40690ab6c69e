"""View any strided reduction as (members, rows, columns) under outer axes, and choose what the lanes hold."""

import math

from oddmul.cpu.reduction.recipe import LEAF, Vector
from oddmul.cpu.staging import LINE
from oddmul.cpu.target import Target
from oddmul.folding import Axis, Problem, power_of_two

_STREAM_BYTES = 16 << 10  # shorter streams are no faster than one
_WORKSPACE_SHARE = 256  # partial states take at most one byte for this many of the input
_MOST_PIECES = 8  # separate loads that make up a vector


class Arrangement:
    """Rows are reduced. Columns and members are kept, and `kept` and `reduced` hold the other axes. No size is 0."""

    def __init__(self, target: Target, problem: Problem) -> None:
        monoid, self._inputs = problem.monoid, problem.inputs
        self.shortest_stream = math.inf if target.reads_one_stream else _STREAM_BYTES
        self.origin, self.single, self.reach = list(problem.origin), problem.single, problem.reach
        self.kept, self.reduced = (problem.simplified([*map(self._upward, x)]) for x in (problem.kept, problem.reduced))
        self.results, self.length = (math.prod(axis.size for axis in axes) for axes in (self.kept, self.reduced))
        self.itemsize = max(dtype.itemsize for dtype in self._inputs)
        # The fewest values for each partial state that keep the workspace small.
        self.worth_a_state = _WORKSPACE_SHARE * sum(dtype.itemsize for dtype in monoid.state) // self.itemsize
        sizes = [step.dtype.itemsize for step in monoid.read.steps + monoid.combine.steps if step.dtype.kind != "b"]
        lanes = target.lanes(max(min(sizes, default=1), min(max(sizes, default=1), 4)))

        light = sum(step.operation != "input" for step in monoid.combine.steps) == 1
        # For shorter rows, joining the lanes costs more than turning several rows on their side.
        fold_from = max(lanes, (4 if light else 32) * min(lanes, _MOST_PIECES))

        self.rows = rows = problem.take(self.reduced, LEAF)
        if self.kept and self.reach(self.kept[0]) <= self.reach(rows):
            self.columns = self.kept.pop(0)
        elif rows.size >= fold_from or (rows.size >= lanes and self.results < min(lanes, _MOST_PIECES)):
            self.columns = self.single
        else:
            self.columns = problem.take(self.kept, LEAF)
        self.members = problem.take(self.kept, LEAF)
        wide = self.columns.size >= 16 * lanes and self.reach(self.columns) <= self.reach(rows)
        self.vector = self._vector(2 * lanes if wide and light else lanes)  # or the loop would cost more than the work
        if self.reach(rows) < LINE <= self.reach(self.columns) and self.is_long(self.columns):
            self._stream_lanes()
        self.results = math.prod(axis.size for axis in (self.members, self.columns, *self.kept))

    def is_long(self, axis: Axis) -> bool:
        """Whether it is worth cutting into streams."""
        return axis.size >= 128 * LEAF and LEAF * self.shortest_stream <= axis.size * self.reach(axis) < math.inf

    def _stream_lanes(self) -> None:
        """Give each lane a stream of whole rows. The streams overlap a little, to cover them all."""
        (size, strides), width = self.columns, self.vector.width
        apart = size // width - 1 | 1  # odd, or the streams could all compete for one set of the cache
        self.kept.insert(0, self.members)
        self.members = Axis(size - (width - 1) * apart, strides)
        self.columns = Axis(width, tuple(apart * stride for stride in strides))

    def _upward(self, axis: Axis) -> Axis:
        """Pointing up through memory."""
        if sum(axis.strides[: len(self._inputs)]) >= 0:
            return axis
        self.origin = [start + (axis.size - 1) * stride for start, stride in zip(self.origin, axis.strides)]
        return Axis(axis.size, tuple(-stride for stride in axis.strides))

    def _vector(self, lanes: int) -> Vector:
        members, rows, columns = self.members, self.rows, self.columns
        if columns.size == 1 and rows.size >= lanes:
            return Vector(1, lanes, stacked=True, folded=True)
        each = list(zip(self._inputs, members.strides, rows.strides, columns.strides))
        end_to_end = all(down == columns.size * across for _, _, down, across in each)
        wasteful = columns.size % lanes != 0 and columns.size < 2 * lanes
        if end_to_end and wasteful and rows.size >= lanes * self.worth_a_state:
            return Vector(1, lanes, stacked=True)
        if any(across not in (0, dtype.itemsize) for dtype, _, _, across in each):
            return Vector(1, power_of_two(min(columns.size, lanes, 2 * _MOST_PIECES)))
        # Spare lanes stay within an array if each member has another at least a row's width away.
        width = power_of_two(2 * columns.size - 1)
        group = power_of_two(min(members.size - 1, lanes // width, _MOST_PIECES))
        roomy = members.size > 1 and all(step >= columns.size * across for _, step, _, across in each if across)
        if columns.size < width <= lanes and roomy:
            return Vector(group, width, spare=width - columns.size)
        width = power_of_two(min(columns.size, lanes))
        return Vector(power_of_two(min(members.size, lanes // width, _MOST_PIECES)), width)
