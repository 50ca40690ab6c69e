"""Cut a reduction into tiles, chunks and passes for a GPU, and run them.

Nothing here looks at addresses, so the order of additions cannot depend on them. Sizes reach the kernel as arguments,
and only the shape of a tile is compiled in.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from oddmul import arrays
from oddmul.folding import Axis, Problem, power_of_two
from oddmul.gpu import operators
from oddmul.gpu.launch import blocks, launch
from oddmul.gpu.reduction.fold import fold
from oddmul.gpu.tuples import hidden
from oddmul.monoid import Monoid

_THREADS = 128  # in four warps
_STEPS = 8  # loads that a thread has on their way at once
_WALKING_BYTES, _PASSING_BYTES = 64, 192  # of a thread's states, if they last through a loop and if not; from ptxas
_HEAVY_BYTES = 16  # a state that costs more to shuffle than half a sector costs to load
_SECTOR_BYTES = 32  # the least that memory serves
_LEAST_HEIGHT = 8  # for long rows; that leaves a cache line or two across, and makes many tiles
_CHUNK_LEAVES = 4, 32  # the fewest that are worth a program, and the most that a state takes one after another
_BUSY, _PLENTY = 3, 16  # programs for each multiprocessor: enough to keep memory busy, and enough to finish together
_SMALL = 8  # leaves for each multiprocessor, which it takes all at once
_WORKSPACE_SHARE = 128  # partial states take at most one byte for this many of the input


class Tile(NamedTuple):
    """What is compiled into a kernel, besides its operators and what is known of its strides."""

    depth: int  # members
    height: int  # rows
    width: int  # columns
    length: int  # elements of the run
    steps: int  # tiles in a leaf
    full: int = 0  # if there is one leaf, the steps of it that need no mask
    one_leaf: bool = False  # it holds all the rows


@dataclass(frozen=True)
class Plan:
    """One pass, and if that leaves partial states, the plan that joins them."""

    monoid: Monoid
    programs: int
    numbers: tuple
    constants: dict[str, Any]
    partials: int
    then: "Plan | None"

    @property
    def workspace_bytes(self) -> int:
        size = sum(dtype.itemsize for dtype in self.monoid.state)
        return self.partials * size + self.then.workspace_bytes if self.then else 0

    def run(self, slots: torch.Tensor, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        written = outputs
        if self.then:
            kinds = map(arrays.torch_dtype, self.monoid.state)
            written = [torch.empty(self.partials, dtype=kind, device=slots.device) for kind in kinds]
        launch(fold, self.programs, tuple(inputs), tuple(written), slots, *self.numbers, **self.constants)
        if self.then:
            self.then.run(slots, written, outputs)


def _holding(size: int) -> int:
    return power_of_two(2 * size - 1)


class _Planner:
    def __init__(self, problem: Problem, processors: int, count: int, first_pass: bool) -> None:
        self.problem, self.processors, self.count, self.n = problem, processors, count, len(problem.inputs)
        self.itemsize = max(dtype.itemsize for dtype in problem.inputs)
        self.state_bytes = sum(dtype.itemsize for dtype in problem.monoid.state)
        self.steps = _STEPS // min(self.n, 2)
        self.vector = min(16 // self.itemsize, 8)  # the elements in one load, where strides allow
        self._name_axes()
        self.multiples = [self._multiples(i, first_pass) for i in range(len(problem.origin))]
        self.tile = self._tile()

    def _name_axes(self) -> None:
        problem = self.problem
        self.kept, self.reduced = problem.simplified(problem.kept), problem.simplified(problem.reduced)
        # With a second reduced axis to walk along, a short one lies across the lanes, with any nearer columns.
        nearest = sorted(self.reduced[:1] + self.kept[:1], key=problem.reach)
        short = (
            len(self.reduced) > 1
            and math.prod(_holding(axis.size) for axis in nearest[: nearest.index(self.reduced[0]) + 1]) <= _THREADS
        )
        self.run = self.reduced.pop(0) if short else problem.single
        self.rows = problem.take(self.reduced, _THREADS)
        between = self.kept and problem.reach(self.kept[0]) <= problem.reach(self.rows)
        self.columns = self.kept.pop(0) if between else problem.single
        self.members = problem.take(self.kept, _THREADS)
        self.axes = [self.members, self.rows, self.columns, self.run, *self.kept, *self.reduced]
        self.sweeps, self.outer = (math.prod(axis.size for axis in axes) for axes in (self.reduced, self.kept))

    def _multiples(self, operand: int, widely: bool) -> tuple[int, ...]:
        """What the compiler needs to know of an input's strides for wide loads, as `fold` describes."""
        if operand >= self.n:
            return (1,) * len(self.axes)
        size, strides = self.problem.inputs[operand].itemsize, [axis.strides[operand] for axis in self.axes]
        dense = strides.index(size) if size in strides[:4] else None
        aligned = dense is not None and not any(x % (size * self.vector) for i, x in enumerate(strides) if i != dense)
        return tuple(0 if i == dense else self.vector if widely and aligned else 1 for i in range(len(strides)))

    def _lanes(self, steps: int, state_bytes: int) -> int:
        """Across the members, rows and columns of a tile. Fewer steps leave registers for more lanes."""
        wide = any(self.vector in multiples for multiples in self.multiples[: self.n])
        each = (self.vector if wide else min(self.vector, 4)) * power_of_two(self.steps // steps)
        return _THREADS * min(each, power_of_two(state_bytes // self.state_bytes)) // _holding(self.run.size)

    def _tile(self) -> Tile:
        """Joining lanes costs more than joining steps, so shorter rows get fewer lanes, and other results the rest.

        A small call is over at once with any tile. It takes a more general one, which spares the compiler.
        """
        rows, length, lanes = self.rows.size, _holding(self.run.size), self._lanes(self.steps, _WALKING_BYTES)

        def filled(lanes: int, height: int, *leaf: Any) -> Tile:
            width = min(_holding(self.columns.size), lanes // height)
            return Tile(lanes // (height * width), height, width, length, *leaf)

        width = min(_holding(self.columns.size), power_of_two(lanes // (_LEAST_HEIGHT if length == 1 else 2)))
        if self._is_small(tall := filled(lanes, lanes // width, self.steps)):
            return tall
        sector = power_of_two(_SECTOR_BYTES // (self.itemsize * width * length))
        spare = lanes // (_holding(self.members.size) * _holding(self.columns.size))
        height = min(max(power_of_two(rows // (2 * self.steps)), sector, spare), tall.height)
        if self._is_small(walking := filled(lanes, height, self.steps)) or rows > height * self.steps:
            return walking
        height = min(height, _holding(rows))
        if self.state_bytes >= _HEAVY_BYTES and 2 * rows <= height * self.steps and height > spare:
            height = power_of_two(height // 2)
        steps = max(blocks(rows, height), 1)
        lanes = self._lanes(steps, _WALKING_BYTES if self.reduced else _PASSING_BYTES)
        return filled(lanes, height, steps, rows // height, True)

    def _is_small(self, tile: Tile) -> bool:
        return math.prod(self._tiles(tile)) * self.outer * self.sweeps <= _SMALL * self.processors

    def _tiles(self, tile: Tile) -> tuple[int, int, int]:
        """How many there are along the members and the columns, and how many leaves along the rows."""
        leaves = max(blocks(self.rows.size, tile.height * tile.steps), 1)
        return blocks(self.members.size, tile.depth), blocks(self.columns.size, tile.width), leaves

    def _chunks(self, tiles: int, leaves: int) -> int:
        """If there are few tiles or they have far to walk, cut their walk, as far as the workspace allows."""
        few, many = _CHUNK_LEAVES
        if leaves <= (many if tiles >= _BUSY * self.processors else 2 * few):
            return 1
        wanted = max(min(blocks(_PLENTY * self.processors, tiles), leaves // few), blocks(leaves, many))
        length = self.rows.size * self.run.size * self.sweeps
        return max(min(wanted, length * self.itemsize // (_WORKSPACE_SHARE * self.state_bytes)), 1)

    def _through_partial_states(self, row_chunks: int, sweep_chunks: int) -> tuple[int, Plan]:
        """Write states, as (kept axes, chunks, columns). Gives how many there are, and the next pass."""
        problem, n, state = self.problem, self.n, self.problem.monoid.state
        order = [2, 1, 3, 0, *range(4, 4 + len(self.kept))]  # among the axes, fastest first
        sizes = [{1: row_chunks, 3: sweep_chunks}.get(i, self.axes[i].size) for i in order]
        steps = {at: tuple(math.prod(sizes[:i]) * dtype.itemsize for dtype in state) for i, at in enumerate(order)}
        later = [Axis(size, (*steps[i], 0, *self.axes[i].strides[n + 1 :])) for i, size in zip(order, sizes)]
        origin = (0,) * len(later[0].strides)
        second = Problem(
            problem.monoid.from_states(), state, problem.outputs, later[:1] + later[3:], later[1:3], origin
        )
        self.problem = problem._replace(monoid=problem.monoid.to_states(), outputs=state)
        unused = (0,) * len(state)
        self.axes = [Axis(x.size, x.strides[: n + 1] + steps.get(i, unused)) for i, x in enumerate(self.axes)]
        self.multiples[n + 1 :] = [self.multiples[n]] * len(state)
        return math.prod(sizes), _Planner(second, self.processors, self.count, first_pass=False).plan()

    def plan(self) -> Plan:
        deep, across, leaves = self._tiles(self.tile)
        chunks = self._chunks(deep * across * self.outer, leaves * self.sweeps)
        chunk_sweeps, chunk_leaves = blocks(self.sweeps, chunks), blocks(leaves, max(chunks // self.sweeps, 1))
        cuts = blocks(leaves, chunk_leaves), blocks(self.sweeps, chunk_sweeps)
        partials, then = self._through_partial_states(*cuts) if cuts != (1, 1) else (0, None)

        monoid, inputs, outputs = self.problem[:3]
        grid = across, *cuts, deep, *(axis.size for axis in self.kept)
        sizes = *(axis.size for axis in self.axes[:4]), self.sweeps, chunk_leaves, chunk_sweeps, self.count
        # A masked load is wide only if the edge of its dense axis lies between two vectors.
        dense = {x.index(0) for x in self.multiples if 0 in x and self.vector in x}
        size_multiples = [self.vector if i in dense and size % self.vector == 0 else 1 for i, size in enumerate(sizes)]
        if not self.reduced:
            size_multiples[4] = size_multiples[6] = 0
        units = [*(dtype.itemsize for dtype in inputs), 1, *(dtype.itemsize for dtype in outputs)]
        strides = [[axis.strides[i] // unit for axis in self.axes] for i, unit in enumerate(units)]
        numbers = (
            _hidden(sizes, size_multiples),
            tuple(map(_hidden, strides, self.multiples)),
            tuple(map(hidden, grid)),
            tuple(hidden(axis.size) for axis in self.reduced),
        )
        constants = {
            **{name: operators.function(getattr(monoid, name)) for name in ("init", "read", "combine", "write")},
            "size_multiples": tuple(size_multiples),
            "stride_multiples": sum(self.multiples, ()),
            "extents": tuple(n if step else 1 for x in strides[: self.n + 1] for step, n in zip(x, self.tile[:4])),
            **self.tile._asdict(),
        }
        return Plan(monoid, math.prod(grid), numbers, constants, partials, then)


def _hidden(numbers: Sequence[int], multiples: Sequence[int]) -> tuple[int, ...]:
    return tuple(hidden(number // max(multiple, 1)) for number, multiple in zip(numbers, multiples))


def plan(problem: Problem, processors: int) -> Plan:
    """The problem has results, starts at the origin, and has no negative strides."""
    if not (count := math.prod(axis.size for axis in problem.reduced)):
        problem = problem._replace(reduced=[problem.single._replace(size=0)])
    return _Planner(problem, processors, count, first_pass=True).plan()
