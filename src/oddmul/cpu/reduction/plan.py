"""Cut a reduction into sweeps, panels, chunks and passes, and run them.

Nothing here looks at addresses or at the number of threads, so the order of additions cannot depend on them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from oddmul.cpu import threads
from oddmul.cpu.compile import Kernel, kernel
from oddmul.cpu.reduction.axes import Arrangement
from oddmul.cpu.reduction.fold import fold
from oddmul.cpu.reduction.recipe import COORDINATES, LEAF, Access, Cuts, Recipe, Spacing
from oddmul.cpu.staging import LINE, ceiling
from oddmul.cpu.target import Target
from oddmul.folding import Axis, Problem, power_of_two
from oddmul.monoid import POSITION

_RUN_STEPS = 16 * LEAF  # the most that one state takes before it goes onto the stack
_SWEEP_BYTES = 2 << 10  # of a stream; what is read out of order must be near the prefetching
_TURN_BYTES = 512  # read from one stream before the next has its turn
_PANEL_BYTES = 128 << 10
_CHUNK_BYTES = 512 << 10, 16 << 20  # at least enough to be worth a task, and at most a few milliseconds
_UNITS = 128  # enough to share among many threads
_STEPS = {"exp": 50, "log": 50, "log1p": 50, "logaddexp": 100}  # their time, in that of simple steps
_READ_RATE = 30e9  # bytes a second on one thread, roughly
_PAGE = 4096
_NOWHERE = (0,) * COORDINATES


@dataclass(frozen=True)
class Plan:
    """One pass, and if that leaves partial states, the plan that joins them."""

    recipe: Recipe
    table: np.ndarray
    units: int
    elements: int
    seconds: float
    partials: int
    then: "Plan | None"

    @cached_property
    def code(self) -> Kernel:
        return kernel(fold, self.recipe)

    @property
    def workspace_bytes(self) -> int:
        size = sum(dtype.itemsize for dtype in self.recipe.monoid.state)
        return self.partials * size + self.then.workspace_bytes if self.then else 0

    def run(self, slots: np.ndarray, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray], count: int) -> None:
        written = [np.empty(self.partials, dtype) for dtype in self.recipe.monoid.state] if self.then else outputs
        size, tasks = threads.share(self.units, self.seconds)
        arrays = slots, self.table, *inputs, *written
        threads.run(self.code, arrays, (count, size), tasks, self.seconds, self.elements)
        if self.then:
            self.then.run(slots, written, outputs, count)


def _access(dtype: np.dtype, across: int, down: int | None = None) -> Access:
    if across in (0, dtype.itemsize):
        return Access(dtype, Spacing.DENSE if across else Spacing.SAME)
    return Access(dtype, Spacing.TURNED if down == dtype.itemsize else Spacing.APART)


def _even(size: int, most: int, multiple: int) -> int:
    """The length of nearly equal pieces of `size`: a multiple of `multiple`, and if it can be, at most `most`."""
    return ceiling(ceiling(size, ceiling(size, max(most // multiple, 1) * multiple)), multiple) * multiple


class _Planner(Arrangement):
    def __init__(self, target: Target, problem: Problem) -> None:
        super().__init__(target, problem)
        self.target, self.problem, self.n = target, problem, len(problem.inputs)
        self.long_columns = self.columns.size * self.vector.step_rows
        # The kept axes whose elements lie between one row and the next.
        self.between = [axis for axis in (self.columns, self.members) if self.reach(axis) < self.reach(self.rows)]
        self.last_position = problem.origin[self.n] + sum((size - 1) * max(x[self.n], 0) for size, x in problem.reduced)
        self._cut_sweeps()
        self._cut_panels()
        self._cut_chunks()

    def _cut_sweeps(self) -> None:
        """Choose the order of reading: streams of rows if those are long, else streams of members, else one stream."""
        rows, step = self.rows, self.vector.step_rows
        step_bytes = self.itemsize * step * math.prod(axis.size for axis in self.between)
        steps = rows.size // (LEAF * step)
        turned = not self.vector.stacked and not self.between
        self.streamed = step_bytes < self.shortest_stream <= steps * step_bytes and not turned
        outermost = self.members not in self.between and self.is_long(self.members)
        in_order = self.long_columns <= self.vector.width or rows.size * step_bytes <= _TURN_BYTES
        self.dealt = outermost and in_order and not (self.streamed or turned)
        if self.streamed:
            if steps * step_bytes % _PAGE < LINE and step_bytes < _PAGE:  # or they all compete for one set of the cache
                steps -= ceiling(2 * LINE, step_bytes)
            self.stream_rows = steps * step
            self.sweep_steps = min(LEAF * power_of_two(_SWEEP_BYTES // (4 * step_bytes)), _RUN_STEPS)
            self.sweep_rows = self.sweep_steps // LEAF * step
        else:
            self.stream_rows = rows.size
            size = _TURN_BYTES if self.dealt else _SWEEP_BYTES
            self.sweep_steps = min(max(power_of_two(size // step_bytes), LEAF), _RUN_STEPS)
            if (self.vector.folded and not self.dealt) or rows.size < min(2 * self.sweep_steps, _RUN_STEPS) * step:
                self.sweep_steps = min(ceiling(rows.size, step), _RUN_STEPS)
            self.sweep_rows = self.sweep_steps * step
        self.run_shift = power_of_two(_RUN_STEPS // self.sweep_steps).bit_length() - 1
        self.blocks = ceiling(self.stream_rows, self.sweep_rows)
        axes = [(self.reach(axis), axis.size, (*_NOWHERE, *axis.strides)) for axis in self.reduced]
        axes.append((self.reach(rows) * self.sweep_rows, self.blocks, (0, 0, self.sweep_rows)))
        self.sweep_axes = [(size, strides) for _, size, strides in sorted(axes) if size > 1]
        self.sweeps = math.prod(size for size, _ in self.sweep_axes)

    def _cut_panels(self) -> None:
        """Take as many slots together as the stack has room for."""
        vector, monoid = self.vector, self.problem.monoid
        slots = _PANEL_BYTES // (vector.lanes * self.itemsize * self.sweep_steps)
        if self.sweeps > 1:
            levels = ceiling(self.sweeps, 1 << self.run_shift).bit_length()
            slots = min(slots, vector.stack_bytes(monoid) // (levels * vector.slot_bytes(monoid)))
        # Long rows are read to their end before their neighbours, unless those lie between them.
        across, down = (self.blocks == 1 or axis in self.between for axis in (self.columns, self.members))
        self.panel_columns = _even(self.long_columns, slots * vector.width if across else 1, vector.width)
        groups = slots // (self.panel_columns // vector.width)
        self.stream_members = (ceiling(self.members.size, LEAF * vector.group) | 1) * vector.group
        members = self.members.size
        if self.dealt:
            members = LEAF * self.stream_members
        if not down:
            groups = min(groups, LEAF if self.dealt else 1)
        self.panel_members = _even(members, groups * vector.group, vector.group)
        self.panels = ceiling(members, self.panel_members), ceiling(self.long_columns, self.panel_columns)

    def _cut_chunks(self) -> None:
        """If panels are few or huge, cut the rows too, as far as the workspace allows."""
        units = math.prod(self.panels) * math.prod(axis.size for axis in self.kept)
        size = self.results * self.length * self.itemsize // units
        wanted = max(min(size // _CHUNK_BYTES[0], _UNITS // units), size // _CHUNK_BYTES[1])
        self.spilled = 1 if self.vector.folded else self.vector.step_rows  # states that a chunk leaves for a result
        allowed = self.length // (self.worth_a_state * self.spilled)
        self.chunk_sweeps = ceiling(self.sweeps, max(1, min(wanted, allowed)))
        self.chunks = ceiling(self.sweeps, self.chunk_sweeps)
        self.units = units * self.chunks

    def _through_partial_states(self) -> tuple[Plan, tuple[int, ...]]:
        """Write states, as (chunks, kept axes, stacked rows, columns). Gives the next pass and a chunk's strides."""
        problem, n, state = self.problem, self.n, self.problem.monoid.state
        kept = [self.columns, self.members, *self.kept]
        sizes = [kept[0].size, self.spilled, *(axis.size for axis in kept[1:])]
        steps = [tuple(math.prod(sizes[:i]) * dtype.itemsize for dtype in state) for i in range(len(sizes) + 1)]
        spill, chunk = steps.pop(1), steps.pop()
        rest = self.single.strides[n:]
        second = Problem(
            problem.monoid.from_states(),
            state,
            problem.outputs,
            [Axis(axis.size, (*step, 0, *axis.strides[n + 1 :])) for axis, step in zip(kept, steps)],
            [Axis(self.chunks, chunk + rest), Axis(self.spilled, spill + rest)],
            (0,) * (len(state) + 1) + tuple(self.origin[n + 1 :]),
        )
        self.problem = problem._replace(monoid=problem.monoid.to_states(), outputs=state)
        self.origin = self.origin[: n + 1]
        self.columns, self.members, *self.kept = (Axis(x.size, x.strides[: n + 1] + s) for x, s in zip(kept, steps))
        return plan(self.target, second), (0,) * (n + 1) + chunk

    def _prefetching(self) -> tuple[tuple[int, ...], int]:
        """The inputs of which a sweep reads one run of memory, and how far ahead to fetch them."""
        if self.streamed or self.dealt:  # the processor follows streams better by itself
            return (), 0
        vector, columns = self.vector, ceiling(self.panel_columns, self.vector.step_rows)
        extents = (self.members, self.panel_members), (self.columns, columns), (self.rows, self.sweep_rows)
        members, columns, rows = sizes = [min(size, axis.size) for axis, size in extents]
        runs = tuple(
            i
            for i, dtype in enumerate(self.problem.inputs)
            if sum((size - 1) * axis.strides[i] for size, (axis, _) in zip(sizes, extents))
            == (math.prod(sizes) - 1) * dtype.itemsize
        )
        # Elements that a few slots read between them, out of order.
        tangled = (members if self.members in self.between else vector.group) * rows
        tangled *= columns if self.columns in self.between else 0 if vector.folded else vector.width
        ahead = tangled + self.target.ahead // self.itemsize
        return runs if tangled * self.itemsize <= 8 * self.target.ahead else (), ahead

    def plan(self) -> Plan:
        vector, n, (prefetched, ahead) = self.vector, self.n, self._prefetching()
        partials = self.results * self.chunks * self.spilled
        then, chunk = self._through_partial_states() if partials > self.results else (None, ())
        monoid, inputs, outputs = self.problem[:3]
        members, rows, columns = self.members, self.rows, self.columns
        across = (rows if vector.folded else columns).strides[:n] + columns.strides[n:]
        unit_axes = [
            (self.panels[1], (0, self.panel_columns)),
            (self.chunks, (0, 0, 0, self.chunk_sweeps, *chunk)),
            (self.panels[0], (self.panel_members,)),
            *((axis.size, (*_NOWHERE, *axis.strides)) for axis in self.kept),
        ]
        unit_axes = [axis for axis in unit_axes if axis[0] > 1]
        pace = ceiling(vector.group * self.long_columns, ceiling(self.long_columns, vector.width))
        cuts = Cuts(
            *(members.size, self.long_columns, rows.size, columns.size),
            *(self.stream_rows, self.stream_members, self.sweep_rows, self.sweeps, self.run_shift),
            *(self.panel_members, self.panel_columns, self.chunk_sweeps, self.units),
            *(len(unit_axes), len(self.sweep_axes), ahead, pace),
        )
        table, size = list(cuts), COORDINATES + n + 1 + len(outputs)
        for offsets in self.origin, members.strides, across, rows.strides:
            table += [*_NOWHERE, *offsets, *[0] * size][:size]
        for count, strides in unit_axes + self.sweep_axes:
            table += [count, *strides, *[0] * size][: 1 + size]
        steps = rows.size // vector.step_rows
        recipe = Recipe(
            monoid,
            tuple(map(_access, inputs, across, [None] * n if vector.stacked or self.streamed else rows.strides)),
            tuple(map(_access, outputs, across[n + 1 :])),
            vector,
            position=np.dtype(np.uint32) if self.last_position < 1 << 32 else POSITION,
            one_across=self.long_columns <= vector.width,
            one_sweep=self.sweeps == 1,
            few_steps=steps if steps < 2 * LEAF and self.blocks == 1 and not self.streamed else 0,
            streamed=self.streamed,
            dealt=self.dealt,
            prefetched=prefetched,
        )
        work = 6 + sum(_STEPS.get(step.operation, 1) for step in monoid.read.steps + monoid.combine.steps)
        elements, work = self.results * self.length, work * vector.lanes / pace
        computing = (elements + 4 * self.results) * work / vector.lanes * 0.08e-9
        seconds = max(computing, elements * self.itemsize / _READ_RATE)
        return Plan(recipe, np.array(table, np.int64), self.units, elements, seconds, partials, then)


def plan(target: Target, problem: Problem) -> Plan:
    return _Planner(target, problem).plan()
