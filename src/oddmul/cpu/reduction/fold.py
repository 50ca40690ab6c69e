"""The loop of every reduction. It folds the rows of an array of (members, rows, columns), under any outer axes.

A unit of work is a panel of members and columns, and a chunk of the rows. A sweep takes a few rows across the
whole panel, one slot (a vector of states) at a time. Steps are joined as a tree before they meet their slot, and
every few sweeps the slots go onto a stack that joins equals, so rounding grows as the logarithm of the length.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from oddmul.cpu.evaluate import Evaluator
from oddmul.cpu.reduction.lanes import Lanes, Strides
from oddmul.cpu.reduction.recipe import COORDINATES, LEAF, Cuts, Recipe
from oddmul.cpu.staging import (
    BOOL,
    BYTE,
    INDEX,
    LINE,
    WORD,
    Index,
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
from oddmul.cpu.vector import any_lane, concatenate, popcount, trailing_zeros, tree
from oddmul.cpu.views import Arguments
from oddmul.expression import Routine
from oddmul.monoid import POSITION

State = list[Value]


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
        self.recipe, self.monoid, self.vector = recipe, recipe.monoid, recipe.vector
        routines = self.monoid.init, self.monoid.read, self.monoid.combine, self.monoid.write, *self.monoid.shortcut
        self.evaluate = Evaluator(arguments.pointer(WORD), *(routine.steps for routine in routines))
        self.init = self.evaluate.results(self.monoid.init, [constant(0, INDEX, self.vector.lanes)])
        table = arguments.pointer(INDEX)
        self.data = [arguments.pointer(BYTE) for _ in recipe.inputs + recipe.outputs]
        self.count = arguments.integer()
        self.cuts = Cuts(*(table[i] for i in range(len(Cuts._fields))))
        lists, size, n = table + len(self.cuts), COORDINATES + len(self.data) + 1, len(recipe.inputs)
        self.origin, *strides = ([lists[i * size + j] for j in range(size)] for i in range(4))
        self.unit_axes = lists + 4 * size
        self.sweep_axes = self.unit_axes + self.cuts.unit_axes * (size + 1)
        each = [Strides(*x) for x in zip(*strides)][COORDINATES:]
        self.inputs = [Lanes(*x, self.vector) for x in zip(recipe.inputs, each)]
        written = self.vector._replace(width=1) if self.vector.folded else self.vector
        self.outputs = [Lanes(*x, written) for x in zip(recipe.outputs, each[n + 1 :])]
        self.position_stride = each[n].row
        self.slot_bytes = self.vector.slot_bytes(self.monoid)
        self.stack = scratch(BYTE, 0 if recipe.one_sweep else self.vector.stack_bytes(self.monoid))

    def combine(self, first: State, second: State) -> State:
        return self.evaluate.results(self.monoid.combine, [*first, *second])

    def joined(self, steps: list[tuple[Value, ...]]) -> State:
        """The tree of the states of some steps' values."""

        def by(read: Routine, combine: Routine) -> State:
            states = [self.evaluate.results(read, values) for values in steps]
            return tree(lambda x, y: self.evaluate.results(combine, [*x, *y]), states)

        if not self.monoid.shortcut or len(steps) == 1:
            return by(self.monoid.read, self.monoid.combine)
        state = Variable(by(*self.monoid.shortcut))
        with when(any_lane(state.value[-1]), likely=False):
            state.value = by(self.monoid.read, self.monoid.combine)
        return state.value

    def across_lanes(self, state: State) -> State:
        """The join of all the lanes, in the first. Vectors stay a few lanes wide, or LLVM would branch on each."""
        lanes = len(state[0])
        while lanes := lanes // 2:
            kept = range(max(lanes, min(len(state[0]), 4)))
            state = self.combine(*([part.shuffle([i ^ flip for i in kept]) for part in state] for flip in (0, lanes)))
        return state

    def _parts(self, slot: Pointer) -> list[Pointer]:
        starts = accumulate((self.vector.lanes * dtype.itemsize for dtype in self.monoid.state), initial=0)
        return [(slot + at).view(BYTE if dtype == BOOL else dtype) for at, dtype in zip(starts, self.monoid.state)]

    def load(self, slot: Pointer) -> State:
        return [at.load(self.vector.lanes).astype(dtype) for at, dtype in zip(self._parts(slot), self.monoid.state)]

    def store(self, slot: Pointer, state: State) -> None:
        for at, part in zip(self._parts(slot), state):
            at.store(part.astype(at.dtype))

    def unit(self, number: Value) -> None:
        cuts, vector = self.cuts, self.vector
        corner = _moved(self.origin, number, self.unit_axes, cuts.unit_axes)
        self.first_member, self.first_column, _, first_sweep = corner[:COORDINATES]
        self.column_stop = least(self.first_column + cuts.panel_columns, cuts.columns)
        members = LEAF * cuts.stream_members if self.recipe.dealt else cuts.members
        groups = ceiling(least(cuts.panel_members, members - self.first_member), vector.group)
        self.level = level = groups * ceiling(self.column_stop - self.first_column, vector.width) * self.slot_bytes
        if self.recipe.one_sweep:
            sweep = _Sweep(self, corner)
            for _, member, column in self.slots():
                sweep.write(sweep.fold(self.init, member, column), member, column)
            return
        sweeps = least(cuts.chunk_sweeps, cuts.sweeps - first_sweep)
        for i in loop(0, sweeps):
            sweep = _Sweep(self, _moved(corner, first_sweep + i, self.sweep_axes, cuts.sweep_axes))
            # The stack counts runs of sweeps in binary: it has a level for each one bit, and a carry joins two.
            run, last = i >> cuts.run_shift, i + 1 == sweeps
            carries = where((i + 1) >> cuts.run_shift > run, trailing_zeros(run + 1), 0)
            joins, top = where(last, popcount(run), carries), self.stack + popcount(run) * level
            for slot, member, column in self.slots():
                state = Variable(self.init)
                with when(run << cuts.run_shift != i):
                    state.value = self.load(top + slot)
                state.value = sweep.fold(state.value, member, column)
                for join in loop(0, joins):
                    state.value = self.combine(self.load(top + (slot - (join + 1) * level)), state.value)
                for finished in branches(last):
                    if finished:
                        sweep.write(state.value, member, column)
                    else:
                        self.store(top + (slot - joins * level), state.value)

    def slots(self) -> Iterator[tuple[Value, Value, Value]]:
        """The place on the stack, first member and first column of each slot of the panel."""
        cuts, vector = self.cuts, self.vector
        members, columns = Variable(self.first_member), Variable(self.first_column)
        last_member, last_column = cuts.members - vector.group, cuts.columns - vector.width
        for slot in loop(0, self.level, self.slot_bytes):
            # A vector that would cross an edge moves back, and repeats some of its neighbour's work.
            member = members.value
            if self.recipe.dealt:
                turn = member >> vector.group.bit_length() - 1
                member = (turn & LEAF - 1) * cuts.stream_members + (turn >> LEAF.bit_length() - 1) * vector.group
            member = least(member, last_member)
            if vector.spare:  # the last member has no neighbour after it, so its spare lanes come first
                yield slot, member, where(member == last_member, -vector.spare, 0)
            else:
                yield slot, member, index(0) if self.recipe.one_across else least(columns.value, last_column)
            more = constant(0, BOOL) if self.recipe.one_across else columns.value + vector.width < self.column_stop
            columns.value = where(more, columns.value + vector.width, self.first_column)
            members.value = where(more, members.value, members.value + vector.group)


class _Sweep:
    def __init__(self, owner: _Fold, place: Sequence[Value]) -> None:
        self.owner, self.recipe, self.vector, self.cuts = owner, owner.recipe, owner.vector, owner.cuts
        self.row, offsets, n = place[2], list(place[COORDINATES:]), len(owner.inputs)
        self.position = offsets.pop(n)
        starts = [data + offset for data, offset in zip(owner.data, offsets)]
        self.sources, self.results = starts[:n], starts[n:]
        corner = owner.first_member, owner.first_column, self.row
        self.fetching = [at + array.offset(*corner) for at, array in zip(self.sources, owner.inputs)]
        self.fetched = Variable(self.cuts.ahead)

    def fold(self, start: State, member: Value, column: Value) -> State:
        """`start`, joined with this sweep's rows of one slot."""
        owner, cuts, vector, step = self.owner, self.cuts, self.vector, self.vector.step_rows
        lane_rows = constant(range(vector.lanes) if vector.folded else 0, INDEX, vector.lanes)
        if vector.stacked and not vector.folded:
            lane_rows = concatenate([((column + i) // cuts.period).splat(1) for i in range(vector.lanes)])
        narrow = self.recipe.position
        lane_positions = lane_rows.astype(narrow) * owner.position_stride.astype(narrow)

        def read(row: Value, count: int, gap: Index = step) -> State:
            """The tree of `count` steps, `gap` rows apart."""
            vectors = []
            for array, source in zip(owner.inputs, self.sources):
                # If LLVM could follow this offset, it would keep a pointer for every load, and spill them all.
                at = source + (array.offset(member, column, row) ^ cuts.zero)
                vectors.append(array.load_steps(at, array.strides.row * gap, count))
            self.prefetch(count)
            first = (self.position + row * owner.position_stride).astype(narrow) + lane_positions
            strides = [(owner.position_stride * gap * i).astype(narrow) for i in range(count)]
            vectors.append([(first + stride).astype(POSITION) for stride in strides])
            return owner.joined(list(zip(*vectors)))

        state = Variable(start)

        def join(row: Value, count: int, gap: Index = step) -> None:
            state.value = owner.combine(state.value, read(row, count, gap))

        if self.recipe.few_steps:
            join(index(0), self.recipe.few_steps)
            stop = cuts.rows
        else:
            end = least(self.row + cuts.sweep_rows, cuts.stream_rows)
            if self.recipe.streamed:  # the rows that the streams leave over go with their last sweep
                for row in loop(self.row, end, step):
                    join(row, LEAF, cuts.stream_rows)
                rest = LEAF * cuts.stream_rows
                stop = where(end == cuts.stream_rows, cuts.rows, rest)
            else:
                rest, stop = end & -(LEAF * step), end
                for row in loop(self.row, rest, LEAF * step):
                    join(row, LEAF)
            for row in loop(rest, stop & -step, step):
                join(row, 1)
        if vector.stacked:
            with when(stop & step - 1 != 0):  # the last step moves back, and leaves out the rows that it meets again
                joined, new = owner.combine(state.value, read(stop - step, 1)), lane_rows >= -stop & step - 1
                state.value = [where(new, *parts) for parts in zip(joined, state.value)]
        return state.value

    def prefetch(self, steps: int) -> None:
        """Slots may take turns within a run of memory, but it is fetched in order."""
        for i in self.recipe.prefetched:
            size = self.owner.inputs[i].dtype.itemsize
            for offset in range(0, steps * self.vector.lanes * size, LINE):
                (self.fetching[i] + (self.fetched.value * size + offset)).prefetch()
        self.fetched.value += self.cuts.pace * steps

    def write(self, state: State, member: Value, column: Value) -> None:
        owner = self.owner
        if self.vector.folded:
            state = owner.across_lanes(state)
        results = owner.evaluate.results(owner.monoid.write, [*state, owner.count.splat(len(state[0]))])
        for array, start, result in zip(owner.outputs, self.results, results):
            array.store(start, member, column, result.shuffle([0]) if self.vector.folded else result)


def fold(recipe: Recipe) -> None:
    """The kernel. It takes the constants, the table, the inputs, the outputs, the count, and the units in a task."""
    arguments = Arguments()
    folder = _Fold(arguments, recipe)
    for unit in loop(*arguments.span(arguments.integer(), folder.cuts.units)):
        folder.unit(unit)
