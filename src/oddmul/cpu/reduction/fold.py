"""The loop of every reduction. It folds the rows of an array of (members, rows, columns), under any outer axes.

A unit of work is a panel of members and columns, and a chunk of the rows. A sweep takes a few rows across the
whole panel, one slot (a vector of states) at a time. Eight steps are joined as a tree before they meet their
slot, and every few sweeps the slots go onto a stack that joins equals, so rounding grows as the logarithm of
the length.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from oddmul.cpu.evaluate import Evaluator
from oddmul.cpu.reduction.lanes import Access, Lanes, Strides
from oddmul.cpu.staging import (
    BOOL,
    BYTE,
    INDEX,
    LINE,
    WORD,
    Pointer,
    Value,
    Variable,
    branches,
    ceiling,
    constant,
    index,
    least,
    loop,
    scratch,
    when,
    where,
)
from oddmul.cpu.vector import concatenate, fold_runs, popcount, trailing_zeros, tree
from oddmul.cpu.views import Arguments
from oddmul.monoid import Monoid

LEAF = 8  # steps in a tree
_STACK_BYTES = 128 << 10
State = list[Value]


class Recipe(NamedTuple):
    """What a kernel is specialised for."""

    monoid: Monoid
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    group: int  # members in a vector
    width: int  # columns in a vector
    stacked: bool  # a step takes `width` rows, laid end to end as one long row
    folded: bool  # those rows have one column, and the lanes are joined before they are written
    prefetched: tuple[int, ...]  # the inputs of which a sweep reads one run of memory

    @property
    def slot_bytes(self) -> int:
        return self.group * self.width * sum(dtype.itemsize for dtype in self.monoid.state)

    @property
    def stack_bytes(self) -> int:
        return max(_STACK_BYTES, 64 * self.slot_bytes)


class Cuts(NamedTuple):
    """The head of a kernel's table. Lists of coordinates follow it.

    A list holds a member, a column, a row and a sweep, and then an offset for each input, for the position and for
    each output. First come the origin, and the strides of members, columns and rows. Then come the axes that count
    units and those that count sweeps, fastest first, each as its size and its strides.
    """

    members: Any
    columns: Any
    rows: Any
    period: Any  # if rows are stacked, the columns in each
    panel_members: Any
    panel_columns: Any
    sweep_rows: Any
    run_shift: Any  # the slots go onto the stack after 2 ** run_shift sweeps
    sweeps: Any
    chunk_sweeps: Any
    units: Any
    unit_axes: Any
    sweep_axes: Any
    ahead: Any  # how many elements ahead to prefetch
    pace: Any  # sixteenths of an element that a step moves the prefetching on


COORDINATES = 4  # those before the offsets


def _moved(place: Sequence[Value], number: Value, axes: Pointer, count: Value) -> list[Value]:
    """The coordinates of item `number` in the grid that `count` axes span from `place`."""
    moving, rest = Variable(place), Variable(number)
    for i in loop(0, count):
        axis, steps = axes + i * (len(place) + 1), Variable(rest.value)
        with when(i + 1 < count):
            steps.value, rest.value = rest.value % axis[0], rest.value // axis[0]
        moving.value = [x + steps.value * axis[1 + j] for j, x in enumerate(moving.value)]
    return moving.value


class _Fold:
    def __init__(self, arguments: Arguments, recipe: Recipe) -> None:
        self.recipe, self.monoid, self.lanes = recipe, recipe.monoid, recipe.group * recipe.width
        routines = self.monoid.init, self.monoid.read, self.monoid.combine, self.monoid.write
        self.evaluate = Evaluator(arguments.pointer(WORD), *(routine.steps for routine in routines))
        table = arguments.pointer(INDEX)
        self.data = [arguments.pointer(BYTE) for _ in recipe.inputs + recipe.outputs]
        self.count = arguments.integer()
        self.cuts = Cuts(*(table[i] for i in range(len(Cuts._fields))))
        lists, size, n = table + len(self.cuts), COORDINATES + len(self.data) + 1, len(recipe.inputs)
        self.origin, *strides = ([lists[i * size + j] for j in range(size)] for i in range(4))
        self.unit_axes = lists + 4 * size
        self.sweep_axes = self.unit_axes + self.cuts.unit_axes * (size + 1)
        each = [Strides(*x) for x in zip(*strides)][COORDINATES:]
        self.inputs = [Lanes(*x, recipe.group, recipe.width) for x in zip(recipe.inputs, each)]
        self.outputs = [
            Lanes(*x, recipe.group, 1 if recipe.folded else recipe.width) for x in zip(recipe.outputs, each[n + 1 :])
        ]
        self.position_stride = each[n].row
        self.step_rows = recipe.width if recipe.stacked else 1
        self.stack = scratch(BYTE, recipe.stack_bytes)
        self.init = self.evaluate.results(self.monoid.init, [constant(0, INDEX, self.lanes)])

    def combine(self, first: State, second: State) -> State:
        return self.evaluate.results(self.monoid.combine, [*first, *second])

    def _parts(self, slot: Pointer) -> list[Pointer]:
        starts = np.cumsum([0] + [self.lanes * dtype.itemsize for dtype in self.monoid.state])
        return [(slot + int(at)).view(BYTE if x == BOOL else x) for at, x in zip(starts, self.monoid.state)]

    def load(self, slot: Pointer) -> State:
        return [at.load(self.lanes).astype(dtype) for at, dtype in zip(self._parts(slot), self.monoid.state)]

    def store(self, slot: Pointer, state: State) -> None:
        for at, part in zip(self._parts(slot), state):
            at.store(part.astype(at.dtype))

    def unit(self, number: Value) -> None:
        cuts, recipe = self.cuts, self.recipe
        corner = _moved(self.origin, number, self.unit_axes, cuts.unit_axes)
        first_member, first_column, _, first_sweep = corner[:COORDINATES]
        column_stop = least(first_column + cuts.panel_columns, cuts.columns)
        groups = ceiling(least(cuts.panel_members, cuts.members - first_member), recipe.group)
        level = groups * ceiling(column_stop - first_column, recipe.width) * recipe.slot_bytes
        sweeps = least(cuts.chunk_sweeps, cuts.sweeps - first_sweep)
        for sweep in loop(0, sweeps):
            place = _moved(corner, first_sweep + sweep, self.sweep_axes, cuts.sweep_axes)
            row, offsets = place[2], place[COORDINATES:]
            position = offsets.pop(len(self.inputs)) + row * self.position_stride
            starts = [data + offset for data, offset in zip(self.data, offsets)]
            # The stack counts runs in binary: it has a level for each one bit, and a carry joins two levels.
            run, last = sweep >> cuts.run_shift, sweep + 1 == sweeps
            fresh, depth = run << cuts.run_shift == sweep, popcount(run)
            carries = where((sweep + 1) >> cuts.run_shift > run, trailing_zeros(run + 1), 0)
            joins, top = where(last, depth, carries), self.stack + depth * level
            rows = least(cuts.sweep_rows, cuts.rows - row)
            self.fetching = [
                starts[i] + self.inputs[i].offset(first_member, first_column, row) for i in recipe.prefetched
            ]
            self.fetched = Variable(cuts.ahead * 16)
            members, columns = Variable(first_member), Variable(first_column)
            for slot in loop(0, level, recipe.slot_bytes):
                # A vector that would cross an edge moves back, and repeats some of its neighbour's work.
                member = least(members.value, cuts.members - recipe.group)
                column = least(columns.value, cuts.columns - recipe.width)
                state = Variable(self.init)
                with when(~fresh):
                    state.value = self.load(top + slot)
                sources = [at + array.offset(member, column, row) for at, array in zip(starts, self.inputs)]
                self.fold_rows(state, sources, rows, position, column)
                for join in loop(0, joins):
                    state.value = self.combine(self.load(top + (slot - (join + 1) * level)), state.value)
                for finished in branches(last):
                    if finished:
                        self.write(state.value, starts[len(self.inputs) :], member, column)
                    else:
                        self.store(top + (slot - joins * level), state.value)
                more = columns.value + recipe.width < column_stop
                columns.value = where(more, columns.value + recipe.width, first_column)
                members.value = where(more, members.value, members.value + recipe.group)

    def fold_rows(self, state: Variable, sources: list[Pointer], rows: Value, position: Value, column: Value) -> None:
        """Fold `rows` rows of one slot into `state`."""
        recipe, step = self.recipe, self.step_rows
        lane_rows = constant(range(self.lanes) if recipe.folded else 0, INDEX, self.lanes)
        if recipe.stacked and not recipe.folded:
            lane_rows = concatenate([((column + i) // self.cuts.period).splat(1) for i in range(self.lanes)])

        def read(row: Value, count: int) -> State:
            vectors = [
                array.load_steps(at + array.strides.row * row, array.strides.row * step, count)
                for array, at in zip(self.inputs, sources)
            ]
            first = (position + row * self.position_stride).splat(self.lanes)
            vectors.append([first + (lane_rows + i * step) * self.position_stride for i in range(count)])
            return tree(self.combine, [self.evaluate.results(self.monoid.read, x) for x in zip(*vectors)])

        done = index(0)
        for count in LEAF, 1:
            stop = rows & -(count * step)
            for row in loop(done, stop, count * step):
                self.prefetch(count)
                state.value = self.combine(state.value, read(row, count))
            done = stop
        if recipe.stacked:
            with when(done < rows):  # the last step moves back too, and leaves out the rows that it meets again
                joined, new = self.combine(state.value, read(rows - step, 1)), lane_rows >= done - (rows - step)
                state.value = [where(new, *parts) for parts in zip(joined, state.value)]

    def prefetch(self, steps: int) -> None:
        for i, start in zip(self.recipe.prefetched, self.fetching):
            size = self.inputs[i].dtype.itemsize
            for offset in range(0, steps * self.lanes * size, LINE):
                (start + ((self.fetched.value >> 4) * size + offset)).prefetch()
        self.fetched.value += self.cuts.pace * steps

    def write(self, state: State, starts: list[Pointer], member: Value, column: Value) -> None:
        if self.recipe.folded:
            state = fold_runs(self.combine, state, 1)
        results = self.evaluate.results(self.monoid.write, [*state, self.count.splat(len(state[0]))])
        for array, start, result in zip(self.outputs, starts, results):
            array.store(start + array.offset(member, column, 0), result)


def fold(recipe: Recipe) -> None:
    """The kernel. It takes the constants, the table, the inputs, the outputs, the count, and the units in a task."""
    arguments = Arguments()
    folder = _Fold(arguments, recipe)
    for unit in loop(*arguments.span(arguments.integer(), folder.cuts.units)):
        folder.unit(unit)
