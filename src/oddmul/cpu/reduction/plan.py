"""Turn shapes and strides into passes of the reduction loop, and run them.

Nothing here looks at addresses or at the number of threads, so the order of additions cannot depend on them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from oddmul.cpu import threads
from oddmul.cpu.compile import Kernel, kernel
from oddmul.cpu.reduction.fold import COORDINATES, LEAF, Cuts, Recipe, fold
from oddmul.cpu.reduction.lanes import Access, Spacing
from oddmul.cpu.staging import ceiling
from oddmul.cpu.target import Target
from oddmul.monoid import Monoid

_RUN_STEPS = 16 * LEAF  # the most that one state takes in a row
_SWEEP_BYTES = 8 << 10  # what is read out of order stays in the first-level cache
_PANEL_BYTES = 64 << 10
_ROW_BYTES = 16 << 10
_AHEAD_BYTES = 2 << 10
_CHUNK_BYTES = 128 << 10, 16 << 20  # at least enough to be worth a task, and at most a few milliseconds
_UNITS = 256  # enough to share among many threads
_WORKSPACE_SHARE = 256  # partial states take at most one byte for this many of the input


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # in bytes for each input, then in steps for the position, then in bytes for each output


@dataclass(frozen=True)
class Plan:
    """One pass, and if that leaves partial states, the plan that joins them."""

    recipe: Recipe
    table: np.ndarray
    units: int
    elements: int
    seconds: float
    partials: int = 0
    then: "Plan | None" = None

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


def _power_of_two(limit: int) -> int:
    return 1 << max(limit, 1).bit_length() - 1


def _spacing(dtype: np.dtype, across: int, down: int | None = None) -> Access:
    if across in (0, dtype.itemsize):
        return Access(dtype, Spacing.DENSE if across else Spacing.SAME)
    return Access(dtype, Spacing.TURNED if down == dtype.itemsize else Spacing.APART)


def _even(size: int, most: int, multiple: int) -> int:
    """The length of nearly equal pieces of `size`, each a multiple of `multiple` and not far above `most`."""
    return ceiling(ceiling(size, ceiling(size, max(most // multiple, 1) * multiple)), multiple) * multiple


class _Planner:
    def __init__(
        self,
        target: Target,
        monoid: Monoid,
        inputs: Sequence[np.dtype],
        outputs: Sequence[np.dtype],
        kept: Sequence[Axis],
        reduced: Sequence[Axis],
        origin: Sequence[int],
    ) -> None:
        self.target, self.monoid, self.inputs, self.outputs = target, monoid, inputs, outputs
        self.origin, self.n = list(origin), len(inputs)
        self.single = Axis(1, (0,) * len(origin))
        self.kept, self.reduced = self._simplified(kept), self._simplified(reduced)
        self.results, self.length = (math.prod(axis.size for axis in axes) for axes in (kept, reduced))
        self.itemsize = max(dtype.itemsize for dtype in inputs)
        sizes = [step.dtype.itemsize for step in monoid.read.steps + monoid.combine.steps if step.dtype.kind != "b"]
        self.lanes = target.lanes(max(min(sizes, default=1), min(max(sizes, default=1), 4)))
        # The fewest values for each partial state that keep the workspace small.
        self.worth_a_state = _WORKSPACE_SHARE * sum(dtype.itemsize for dtype in monoid.state) // self.itemsize
        self._choose_axes()
        self._choose_lanes()

    def _reach(self, axis: Axis) -> float:
        """How far a step along `axis` moves through the inputs."""
        return sum(map(abs, axis.strides[: self.n])) or math.inf

    def _simplified(self, axes: Sequence[Axis]) -> list[Axis]:
        """Pointing up through memory, nearest neighbours first, and merged where they can be."""
        merged: list[Axis] = []
        for size, strides in sorted((axis for axis in reversed(axes) if axis.size > 1), key=self._reach):
            if sum(strides[: self.n]) < 0:
                self.origin = [start + (size - 1) * stride for start, stride in zip(self.origin, strides)]
                strides = tuple(-stride for stride in strides)
            if merged and strides == tuple(merged[-1].size * stride for stride in merged[-1].strides):
                merged[-1] = merged[-1]._replace(size=merged[-1].size * size)
            else:
                merged.append(Axis(size, strides))
        return merged

    def _take(self, axes: list[Axis]) -> Axis:
        """Remove the nearest of the axes that is long enough for a loop, or else the longest."""
        if not axes:
            return self.single
        return axes.pop(max(range(len(axes)), key=lambda i: min(axes[i].size, LEAF)))

    def _choose_axes(self) -> None:
        self.rows = rows = self._take(self.reduced)
        if self.kept and self._reach(self.kept[0]) <= self._reach(rows):
            self.columns = self.kept.pop(0)
        elif rows.size >= self.lanes and (rows.size >= 24 * self.lanes or self.results < min(self.lanes, 8)):
            self.columns = self.single
        else:  # joining the lanes of each short row would cost more than turning several rows on their side
            self.columns = self._take(self.kept)
        self.members = self._take(self.kept)

    def _choose_lanes(self) -> None:
        rows, columns, lanes = self.rows, self.columns, self.lanes
        self.folded = columns.size == 1 and rows.size >= lanes
        end_to_end = all(down == columns.size * x for down, x in zip(rows.strides[: self.n], columns.strides))
        wasteful = columns.size % lanes != 0 and columns.size < 8 * lanes
        self.stacked = self.folded or (end_to_end and wasteful and rows.size >= lanes * self.worth_a_state)
        self.across = rows if self.folded else columns
        if self.stacked:
            self.group, self.width = 1, lanes
        else:
            gathered = any(x not in (0, dtype.itemsize) for x, dtype in zip(columns.strides, self.inputs))
            self.width = _power_of_two(min(columns.size, lanes, 16 if gathered else lanes))
            self.group = _power_of_two(min(self.members.size, lanes // self.width, 1 if gathered else 8))
        self.step_rows = lanes if self.stacked else 1

    def _is_one_run(self, i: int, panel_members: int, panel_columns: int, sweep_rows: int) -> bool:
        """Whether a sweep reads input i from one stretch of memory, with few gaps."""
        extents = (self.members, panel_members), (self.columns, panel_columns), (self.rows, sweep_rows)
        spans = [(min(size, axis.size), axis.strides[i]) for axis, size in extents]
        size = self.inputs[i].itemsize
        return size + sum((count - 1) * stride for count, stride in spans) == size * math.prod(x for x, _ in spans)

    def plan(self) -> Plan:
        members, columns, rows, step_rows = self.members, self.columns, self.rows, self.step_rows
        group, width, itemsize, n = self.group, self.width, self.itemsize, self.n
        long_columns = columns.size * step_rows

        # Sweeps.
        beside = [axis for axis in (columns, members) if self._reach(axis) < self._reach(rows)]
        row_bytes = itemsize * step_rows * math.prod(axis.size for axis in beside)
        sweep_steps = min(max(_power_of_two(_SWEEP_BYTES // row_bytes), LEAF), _RUN_STEPS)
        sweep_rows = sweep_steps * step_rows
        if rows.size < 2 * sweep_rows and rows.size <= _RUN_STEPS * step_rows:
            sweep_rows = rows.size
        run_shift = _power_of_two(_RUN_STEPS // ceiling(sweep_rows, step_rows)).bit_length() - 1
        sweep_axes = [(self._reach(axis), axis.size, (0, 0, 0, 0, *axis.strides)) for axis in self.reduced]
        blocks = ceiling(rows.size, sweep_rows)
        sweep_axes.append((self._reach(rows) * sweep_rows, blocks, (0, 0, sweep_rows, 0, *self.single.strides)))
        sweeps = math.prod(size for _, size, _ in sweep_axes)

        # Panels.
        slot_bytes = group * width * sum(dtype.itemsize for dtype in self.monoid.state)
        stack_bytes = max(128 << 10, 64 * slot_bytes)
        levels = ceiling(sweeps, 1 << run_shift).bit_length()
        room = stack_bytes // (levels * slot_bytes) if sweeps > 1 else 1 << 30
        slots = max(1, min(room, 2 * _PANEL_BYTES // (group * width * itemsize * ceiling(sweep_rows, step_rows))))
        apart = [blocks > 1 and axis not in beside for axis in (columns, members)]
        panel_columns = _even(long_columns, width if apart[0] else slots * width, width)
        panel_members = _even(members.size, 1 if apart[1] else slots // (panel_columns // width) * group, group)
        panels = ceiling(members.size, panel_members), ceiling(long_columns, panel_columns)
        units = math.prod(panels) * math.prod(axis.size for axis in self.kept)

        # Chunks.
        unit_bytes = self.results * self.length * itemsize // units
        wanted = max(min(unit_bytes // _CHUNK_BYTES[0], _UNITS // units), unit_bytes // _CHUNK_BYTES[1])
        spilled = 1 if self.folded else step_rows
        chunk_sweeps = ceiling(sweeps, max(1, min(wanted, self.length // (self.worth_a_state * spilled))))
        chunks = ceiling(sweeps, chunk_sweeps)

        monoid, outputs, origin, then, partials = self.monoid, self.outputs, self.origin, None, 0
        kept, chunk_strides, across = [columns, members, *self.kept], self.single.strides, self.across
        if chunks * spilled > 1:
            # Partial states lie as (chunks, kept axes, stacked rows, columns).
            monoid, outputs = monoid.to_states(), monoid.state
            sizes = [columns.size, spilled, *(axis.size for axis in kept[1:]), chunks]
            steps = [tuple(math.prod(sizes[:i]) * dtype.itemsize for dtype in outputs) for i in range(len(sizes))]
            kept_steps, none = [steps[0], *steps[2:-1]], (0,) * (1 + len(self.outputs))
            then = plan(
                self.target,
                self.monoid.from_states(),
                outputs,
                self.outputs,
                [Axis(axis.size, (*step, 0, *axis.strides[n + 1 :])) for axis, step in zip(kept, kept_steps)],
                [Axis(chunks, steps[-1] + none), Axis(spilled, steps[1] + none)],
                (0,) * (len(outputs) + 1) + tuple(origin[n + 1 :]),
            )
            kept = [Axis(axis.size, axis.strides[: n + 1] + step) for axis, step in zip(kept, kept_steps)]
            origin, chunk_strides, partials = origin[: n + 1], (0,) * (n + 1) + steps[-1], math.prod(sizes)
        size = COORDINATES + n + 1 + len(outputs)

        def padded(*numbers: int) -> tuple[int, ...]:
            return (*numbers, *(0,) * size)[:size]

        column_strides = across.strides[:n] + kept[0].strides[n:]
        unit_axes = [
            (panels[1], padded(0, panel_columns)),
            (chunks, padded(0, 0, 0, chunk_sweeps, *chunk_strides)),
            (panels[0], padded(panel_members)),
            *((axis.size, padded(0, 0, 0, 0, *axis.strides)) for axis in kept[2:]),
        ]
        unit_table = [(count, *strides) for count, strides in unit_axes if count > 1]
        sweep_table = [(count, *padded(*strides)) for _, count, strides in sorted(sweep_axes) if count > 1]

        real_columns = ceiling(panel_columns, step_rows)
        prefetched = tuple(i for i in range(n) if self._is_one_run(i, panel_members, real_columns, sweep_rows))
        tangled = group * min(panel_columns, long_columns) * ceiling(sweep_rows, step_rows)
        if columns not in beside:
            tangled = 0 if self.folded else width * sweep_rows
        if tangled * itemsize > 4 * _SWEEP_BYTES:
            prefetched = ()
        pace = 16 * group * long_columns // ceiling(long_columns, width)
        ahead = tangled + _AHEAD_BYTES // itemsize

        cuts = Cuts(
            *(members.size, long_columns, rows.size, columns.size, panel_members, panel_columns, sweep_rows),
            *(run_shift, sweeps, chunk_sweeps, units * chunks, len(unit_table), len(sweep_table), ahead, pace),
        )
        lists = [padded(0, 0, 0, 0, *x) for x in (origin, kept[1].strides, column_strides, rows.strides)]
        table = np.array([x for part in (cuts, *lists, *unit_table, *sweep_table) for x in part], np.int64)
        down = [None if self.stacked else stride for stride in rows.strides]
        reads = tuple(map(_spacing, self.inputs, column_strides, down))
        writes = tuple(map(_spacing, outputs, column_strides[n + 1 :]))
        recipe = Recipe(monoid, reads, writes, group, width, self.stacked, self.folded, prefetched)
        elements = self.results * self.length
        work = 6 + len(monoid.read.steps) + len(monoid.combine.steps)
        seconds = (elements + 4 * self.results) * work / (group * width) * 0.12e-9
        return Plan(recipe, table, units * chunks, elements, seconds, partials, then)


def plan(
    target: Target,
    monoid: Monoid,
    inputs: Sequence[np.dtype],
    outputs: Sequence[np.dtype],
    kept: Sequence[Axis],
    reduced: Sequence[Axis],
    origin: Sequence[int],
) -> Plan:
    """How to fold the `reduced` axes. `origin` holds the offsets of the first element, and no size is 0."""
    return _Planner(target, monoid, inputs, outputs, kept, reduced, origin).plan()
