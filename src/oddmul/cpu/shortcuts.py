"""Quicker ways through a semiring tile, each valid only for some operands.

A shortcut surveys the operands as they are packed. Where it cannot vouch for a tile, the careful fold runs.
"""

import math
import operator
from collections.abc import Callable, Iterator

import numpy as np

from oddmul.algebra import sole_operation
from oddmul.cpu import elementary
from oddmul.cpu.evaluate import NUMPY, WITHOUT_NAN
from oddmul.cpu.folds import LogSum, Recipe, Sum
from oddmul.cpu.nest import Geometry, Span
from oddmul.cpu.staging import (
    Pointer,
    Value,
    Variable,
    ceiling,
    chunks,
    constant,
    greatest,
    least,
    loop,
    pinned,
    scratch,
    target,
    unrolled,
    when,
    where,
)
from oddmul.cpu.stream import State
from oddmul.cpu.vector import any_lane, first_lanes, fold_lanes, tree

Tile = list[list[State]]
_KEEP_NAN_OUT = {"input", "constant", "absolute", "fabs", "negative", "positive", "square", "minimum", "maximum"}


class Panels:
    """The packed operands: left rows `pitch` apart, and right panels that each hold a tile's columns for all of K."""

    def __init__(self, dtype: np.dtype, geometry: Geometry, lanes: int) -> None:
        self.shape, self.lanes, self.pitch = geometry, lanes, geometry.depth + 16
        self._left = scratch(dtype, geometry.strip * self.pitch)
        self._right = scratch(dtype, geometry.columns * geometry.depth)

    def left(self, row: Value, k: Value | int = 0) -> Pointer:
        return self._left + (row * self.pitch + k)

    def right(self, column: Value, k: Value | int, depth: Value) -> Pointer:
        within = column & (self.shape.tile_columns - 1)
        return self._right + ((column - within) * depth + k * self.shape.tile_columns + within)

    def left_vectors(self, rows: Value, depth: Value) -> Iterator[Value]:
        for row in loop(0, rows):
            for k in loop(0, depth, self.lanes):
                yield self.left(row, k).load(self.lanes)

    def right_vectors(self, columns: Value, depth: Value) -> Iterator[Value]:
        for i in loop(0, ceiling(columns, self.shape.tile_columns) * self.shape.tile_columns * depth, self.lanes):
            yield (self._right + i).load(self.lanes)

    def fold(
        self, row: Value, column: Value, k: Span, start: State, step: Callable[..., State], quick: bool = False
    ) -> Tile:
        """The register tile: `state = step(state, left, right, position)` in each cell, for each position in `k`."""
        height, width, lanes = self.shape.tile_rows, self.shape.tile_columns, self.lanes
        lefts, panel = [self.left(row + r) for r in range(height)], self.right(column, 0, k.size)
        tile = Variable([[start] * (width // lanes)] * height)
        position = Variable(k.start.astype(start[-1].dtype).splat(lanes))  # only a witness, kept last, uses it
        for i in unrolled(0, k.size, target().unroll if quick and len(start) == 1 else 1):
            rights = [(panel + (i * width + j)).load(lanes) for j in range(0, width, lanes)]
            rows = []
            for states, at in zip(tile.value, lefts):
                left = at[i].splat(lanes)
                cells = zip(states, rights)
                rows.append([list(map(pinned, step(state, left, right, position.value))) for state, right in cells])
            tile.value = rows
            position.value += 1
        return tile.value


class Shortcut:
    def __init__(self, fold: Sum, panels: Panels) -> None:
        self.fold, self.panels = fold, panels

    def survey_right(self, columns: Value, depth: Value) -> None:
        raise NotImplementedError

    def survey_left(self, rows: Value, depth: Value) -> None:
        raise NotImplementedError

    def attempt(self, row: Value, column: Value, k: Span) -> Iterator[Tile]:
        """Yield the tile, in a branch taken only where it is right."""
        raise NotImplementedError


class NoNan(Shortcut):
    """Plain comparisons, where no term can be NaN.

    NaN comes only from the one arithmetic step on the two operands, and if from any values then from their
    extremes or from zero.
    """

    def _corners(self, vectors: Iterator[Value]) -> list[Value]:
        dtype, lanes = self.fold.algebra.operand, self.panels.lanes
        bounds = Variable([constant(math.inf, dtype, lanes), constant(-math.inf, dtype, lanes)])
        for vector in vectors:
            low, high = bounds.value
            bounds.value = [elementary.minimum(low, vector), greatest(vector, high)]
        low, high = fold_lanes(elementary.minimum, bounds.value[0]), fold_lanes(greatest, bounds.value[1])
        return [low, high, least(greatest(low, 0), high)]

    def survey_right(self, columns: Value, depth: Value) -> None:
        self.rights = self._corners(self.panels.right_vectors(columns, depth))

    def survey_left(self, rows: Value, depth: Value) -> None:
        lefts = self._corners(self.panels.left_vectors(rows, depth))
        terms = [self.fold.term(left, right, NUMPY) for left in lefts for right in self.rights]
        self.safe = tree(operator.and_, [term == term for term in terms])

    def attempt(self, row: Value, column: Value, k: Span) -> Iterator[Tile]:
        def step(state: State, left: Value, right: Value, position: Value) -> State:
            return self.fold.step(state, self.fold.term(left, right, balanced), position, WITHOUT_NAN)

        with when(self.safe):
            balanced = self.fold.balanced(WITHOUT_NAN, self.panels.lanes)
            yield self.panels.fold(row, column, k, self.fold.start(self.panels.lanes), step, quick=True)


class SmallIntegers(Shortcut):
    """Plain sums for min-plus and max-plus, where finite operands are small and infinity can be brought in to 1/2."""

    def _small(self, vectors: Iterator[Value]) -> Value:
        infinity = self.fold.algebra.infinity
        limit, large = abs(infinity) // 8, Variable(constant(0, self.fold.algebra.operand, self.panels.lanes))
        for x in vectors:
            large.value |= where((x != infinity) & ((x > limit) | (x < -limit)), x, 0)
        return ~any_lane(large.value)

    def survey_right(self, columns: Value, depth: Value) -> None:
        self.right_safe = self._small(self.panels.right_vectors(columns, depth))

    def survey_left(self, rows: Value, depth: Value) -> None:
        self.safe = self.right_safe & self._small(self.panels.left_vectors(rows, depth))

    def attempt(self, row: Value, column: Value, k: Span) -> Iterator[Tile]:
        infinity = self.fold.algebra.infinity
        bring_in, stand_in = least if infinity > 0 else greatest, infinity // 2

        def step(state: State, left: Value, right: Value, position: Value) -> State:
            return self.fold.step(state, bring_in(left, stand_in) + bring_in(right, stand_in), position, NUMPY)

        def restored(best: Value) -> Value:
            return where(bring_in(best, infinity // 3) == best, best, infinity)

        with when(self.safe):
            tile = self.panels.fold(row, column, k, self.fold.start(self.panels.lanes), step, quick=True)
            yield [[[restored(state[0]), *state[1:]] for state in states] for states in tile]


class Exponentials(Shortcut):
    """LOG as an ordinary product of e^(a - row maximum) and e^(b - column maximum).

    Tiny factors are dropped, so the sum is trusted only where it is far larger than all that was dropped.
    """

    def __init__(self, fold: Sum, panels: Panels) -> None:
        super().__init__(fold, panels)
        dtype, shape = fold.algebra.result, panels.shape
        self.floor = 0.49 * math.log(np.finfo(dtype).tiny)
        self.trusted = math.exp(self.floor) * shape.depth / float(np.finfo(dtype).eps)
        self.powers = Panels(dtype, shape, panels.lanes)
        self.row_scales, self.column_scales = scratch(dtype, shape.strip), scratch(dtype, shape.columns)

    def _lowest(self) -> Variable:
        return Variable(constant(-math.inf, self.fold.algebra.result, self.panels.lanes))

    def _power(self, x: Value, scale: Value) -> Value:
        """An infinite scale gives NaN, which is never trusted, unless all is -inf: then the terms are, too."""
        return elementary.exp_down_to(where((scale == -math.inf) & (x == x), 0, x - scale), self.floor)

    def survey_right(self, columns: Value, depth: Value) -> None:
        lanes, width = self.panels.lanes, self.panels.shape.tile_columns
        for j in loop(0, ceiling(columns, width) * width, lanes):
            scale = self._lowest()
            for k in loop(0, depth):
                scale.value = greatest(self.panels.right(j, k, depth).load(lanes), scale.value)
            (self.column_scales + j).store(scale.value)
            for k in loop(0, depth):
                self.powers.right(j, k, depth).store(
                    self._power(self.panels.right(j, k, depth).load(lanes), scale.value)
                )

    def survey_left(self, rows: Value, depth: Value) -> None:
        lanes = self.panels.lanes
        for i in loop(0, rows):
            largest = self._lowest()
            for k, count in chunks(0, depth, lanes):
                x = self.panels.left(i, k).load(lanes)
                x = x if count is None else where(first_lanes(count, lanes), x, -math.inf)
                largest.value = greatest(x, largest.value)
            self.row_scales[i] = scale = fold_lanes(greatest, largest.value)
            for k in loop(0, depth, lanes):
                self.powers.left(i, k).store(self._power(self.panels.left(i, k).load(lanes), scale.splat(lanes)))

    def attempt(self, row: Value, column: Value, k: Span) -> Iterator[Tile]:
        def step(state: State, left: Value, right: Value, position: Value) -> State:
            return [elementary.multiply_add(left, right, state[0])]

        lanes = self.panels.lanes
        sums = self.powers.fold(row, column, k, [constant(0, self.fold.algebra.result, lanes)], step, quick=True)
        tile = [
            [
                [self.row_scales[row + r] + (self.column_scales + (column + v * lanes)).load(lanes), s]
                for v, (s,) in enumerate(states)
            ]
            for r, states in enumerate(sums)
        ]
        good = [(s >= self.trusted) & (scale < math.inf) for states in tile for scale, s in states]
        with when(~any_lane(~tree(operator.and_, good))):
            yield tile


def choose(recipe: Recipe) -> type[Shortcut] | None:
    algebra = recipe.algebra
    if recipe.thin or algebra.operand != algebra.result:
        return None
    adds = sole_operation(algebra.multiply) == "add"
    if recipe.fold is LogSum:
        return Exponentials if adds else None
    if algebra.selection is None:
        return None
    if algebra.result.kind != "f":
        return SmallIntegers if adds and algebra.infinity else None
    steps = algebra.multiply
    risky = [step for step in steps if step.operation not in _KEEP_NAN_OUT]
    on_inputs = all(steps[i].operation == "input" for step in risky for i in step.operands)
    simple = all(step.operation in ("add", "subtract", "multiply") for step in risky)
    return NoNan if len(risky) <= 1 and on_inputs and simple else None
