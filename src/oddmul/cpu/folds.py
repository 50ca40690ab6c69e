"""What a semiring product keeps for each result, and how terms join it. Both loop nests use these."""

import math
from typing import NamedTuple

import numpy as np

from oddmul.algebra import Algebra, sole_operation
from oddmul.cpu import elementary
from oddmul.cpu.evaluate import NUMPY, Evaluator, Operations, by_multiplying, saturating
from oddmul.cpu.staging import INDEX, Pointer, Value, constant, greatest, pinned, target, where
from oddmul.cpu.stream import State
from oddmul.cpu.target import Target
from oddmul.cpu.views import Layout


class Recipe(NamedTuple):
    algebra: Algebra
    left: Layout
    right: Layout
    results: tuple[Layout, ...]  # the values, and the witnesses if they are wanted
    swapped: bool  # the kernel computes the transposed product
    position: np.dtype  # holds any index into K
    thin: bool = False
    vectors: int = 4  # the most that a row of a tile needs

    @property
    def fold(self) -> type["Sum"]:
        if len(self.results) > 1:
            return Winner
        return LogSum if sole_operation(self.algebra.add) == "logaddexp" else Sum

    def adds_by_multiplying(self, target: Target) -> bool:
        adds = any(step.operation in ("add", "subtract") for step in self.algebra.multiply)
        return adds and target.adds_by_multiplying and self.algebra.result.kind == "f" and self.fold is not LogSum

    @property
    def itemsize(self) -> int:
        return max(self.algebra.operand.itemsize, *(dtype.itemsize for dtype in self.fold.dtypes(self)))


class Sum:
    """The state is the sum so far."""

    spare = 0  # registers that a step needs besides the state

    def __init__(self, recipe: Recipe, slots: Pointer) -> None:
        self.recipe, self.algebra = recipe, recipe.algebra
        self.evaluate = Evaluator(slots, self.algebra.multiply, self.algebra.add)
        self.zero = slots.view(self.algebra.result).load()
        self.careful = saturating(self.algebra.infinity) if self.algebra.infinity else NUMPY

    @staticmethod
    def dtypes(recipe: Recipe) -> tuple[np.dtype, ...]:
        return (recipe.algebra.result,)

    def neutral(self) -> Value:
        """A term that changes nothing. For max-times that is not its zero, which would hide negative products."""
        return constant(self.algebra.extremes[1], self.algebra.result) if self.algebra.selection else self.zero

    def balanced(self, operations: Operations, lanes: int) -> Operations:
        """For the terms of a register tile."""
        if not self.recipe.adds_by_multiplying(target()):
            return operations
        return by_multiplying(operations, pinned(constant(1, self.algebra.result, lanes)))

    def term(self, left: Value, right: Value, operations: Operations) -> Value:
        return self.evaluate(self.algebra.multiply, (right, left) if self.recipe.swapped else (left, right), operations)

    def start(self, lanes: int) -> State:
        return [self.neutral().splat(lanes)]

    def step(self, state: State, term: Value, position: Value, operations: Operations) -> State:
        return [self.evaluate(self.algebra.add, (state[0], term), operations)]

    def merge(self, first: State, second: State) -> State:
        return [self.evaluate(self.algebra.add, (first[0], second[0]), self.careful)]

    def results(self, state: State) -> list[Value]:
        return state


class Winner(Sum):
    """The state is the best term and its position. As in `np.argmin`, the first NaN beats everything."""

    spare = 2

    @staticmethod
    def dtypes(recipe: Recipe) -> tuple[np.dtype, ...]:
        return recipe.algebra.result, recipe.position

    def start(self, lanes: int) -> State:
        return [*super().start(lanes), constant(0, self.recipe.position, lanes)]

    def _beats(self, new: Value, old: Value, careful: bool) -> Value:
        better = new < old if self.algebra.selection == "minimum" else new > old
        return better | ((new != new) & (old == old)) if careful else better

    def step(self, state: State, term: Value, position: Value, operations: Operations) -> State:
        wins = self._beats(term, state[0], operations is self.careful)
        if operations is self.careful:
            return [where(wins, term, state[0]), where(wins, position, state[1])]
        best = self.evaluate(self.algebra.add, (state[0], term), operations)
        return [best, where(wins, position, state[1])]

    def merge(self, first: State, second: State) -> State:
        tied = ~self._beats(first[0], second[0], True) & (second[1] < first[1])
        wins = self._beats(second[0], first[0], True) | tied
        return [where(wins, new, old) for old, new in zip(first, second)]

    def results(self, state: State) -> list[Value]:
        return [state[0], where(state[0] == self.zero, -1, state[1]).astype(INDEX)]


class LogSum(Sum):
    """The state is a scale m and a sum s, standing for m + log(s): one exp a term, and nothing overflows."""

    spare = 6

    @staticmethod
    def dtypes(recipe: Recipe) -> tuple[np.dtype, ...]:
        return (recipe.algebra.result,) * 2

    def start(self, lanes: int) -> State:
        return [constant(x, self.algebra.result, lanes) for x in (-math.inf, 0)]

    def step(self, state: State, term: Value, position: Value, operations: Operations) -> State:
        return self.merge(state, [term, term.filled(1)])

    def merge(self, first: State, second: State) -> State:
        gap = where(first[0] == second[0], 0, second[0] - first[0])  # equal infinities have none; NaN reaches the sum
        ratio = elementary.exp_down_to(-elementary.magnitude(gap), 0.98 * math.log(np.finfo(gap.dtype).tiny))
        small, large = (where(gap > 0, x[1], y[1]) for x, y in ((first, second), (second, first)))
        return [greatest(second[0], first[0]), elementary.multiply_add(small, ratio, large)]

    def results(self, state: State) -> list[Value]:
        return [state[0] + elementary.log(state[1])]
