"""Semiring products: their scheme for the blocked nest, their streaming form, and the choice between them."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from oddmul.algebra import Algebra
from oddmul.cpu import nest, shortcuts, stream
from oddmul.cpu import target as targets
from oddmul.cpu.fetch import fetch_numbers
from oddmul.cpu.folds import LogSum, Recipe, Sum
from oddmul.cpu.nest import Geometry, Span, Totals
from oddmul.cpu.shortcuts import Panels, Tile
from oddmul.cpu.staging import (
    BOOL,
    INDEX,
    WORD,
    Index,
    Value,
    Variable,
    branches,
    ceiling,
    chunks,
    constant,
    loop,
    target,
    when,
    where,
)
from oddmul.cpu.stream import State
from oddmul.cpu.target import Target
from oddmul.cpu.vector import concatenate, first_lanes
from oddmul.cpu.views import Arguments, Layout, layout

_FEW = 3  # rows, up to which a product is bound by memory


class _Operands:
    """The arguments that both loops take."""

    def __init__(self, arguments: Arguments, recipe: Recipe) -> None:
        self.fold: Sum = recipe.fold(recipe, arguments.pointer(WORD))
        self.batches = [arguments.matrix(form) for form in (recipe.left, recipe.right, *recipe.results)]
        self.dtype, self.lanes = recipe.algebra.operand, target().lanes(recipe.itemsize)
        (self.rows, self.columns), self.depth = self.batches[2].shape[-2:], self.batches[0].columns
        self.members: Index = self.batches[2].members

    def choose(self, member: Value) -> None:
        self.left, self.right, *self.outs = (batch.member(member) for batch in self.batches)

    def write(self, state: State, row: Value, column: Value, count: Value | None) -> None:
        for out, result in zip(self.outs, self.fold.results(state)):
            out.store(row, column, result, count)


class _Numbers(_Operands, nest.Scheme):
    @staticmethod
    def geometry(target: Target, recipe: Recipe) -> Geometry:
        lanes, fold, algebra = target.lanes(recipe.itemsize), recipe.fold, recipe.algebra
        quick = shortcuts.choose(recipe)
        steps = sum(step.operation != "input" for step in algebra.multiply + algebra.add)
        rate = lanes * 10e9 / (steps + (20 * fold.spare if fold is LogSum and not quick else fold.spare))
        if recipe.thin:  # a few rows of the right operand at a time, each read as one long run
            return Geometry(1, 4 * lanes, _FEW, _FEW, 4096 // recipe.itemsize, 8, rate / 6, 8)
        if quick is shortcuts.Exponentials:
            rows, vectors = target.tile()
        else:
            rows, vectors = target.tile(
                len(fold.dtypes(recipe)), min(steps - 2, 4) + fold.spare + recipe.adds_by_multiplying(target)
            )
        if recipe.vectors < vectors:
            rows, vectors = min(rows * vectors // recipe.vectors, 8), recipe.vectors
        depth, strip = 256, 8 * rows
        columns = nest.PACKED_BYTES // (depth * recipe.itemsize)
        return Geometry(rows, vectors * lanes, strip, strip * ceiling(1024, strip), columns, depth, rate, 16)

    def __init__(self, arguments: Arguments, geometry: Geometry, recipe: Recipe) -> None:
        super().__init__(arguments, recipe)
        self.shape, self.panels = geometry, Panels(self.dtype, geometry, self.lanes)
        self.totals = [Totals(dtype, geometry.rows, geometry.columns) for dtype in self.fold.dtypes(recipe)]
        kind = shortcuts.choose(recipe)
        self.shortcut = kind(self.fold, self.panels) if kind else None

    def pack_right(self, k: Span, columns: Span) -> None:
        def put(i: Value, j: Value, vector: Value) -> None:
            self.panels.right(j, i, k.size).store(vector.astype(self.dtype))

        vectors = self.shape.tile_columns // self.lanes
        fetch_numbers(self.right, k.start, columns.start, k.size, columns.size, self.lanes, put, vectors)
        if self.shortcut:
            self.shortcut.survey_right(columns.size, k.size)

    def pack_left(self, rows: Span, strip: Span, k: Span, slot: Value) -> None:
        def put(i: Value, j: Value, vector: Value) -> None:
            self.panels.left(i, j).store(vector.astype(self.dtype))

        fetch_numbers(self.left, strip.start, k.start, strip.size, k.size, self.lanes, put)
        whole = ceiling(strip.size, self.shape.tile_rows) * self.shape.tile_rows
        for i in loop(strip.size, whole):  # rubbish could be slow to compute with, or sway a shortcut
            for j in loop(0, k.size, self.lanes):
                self.panels.left(i, j).store(constant(0, self.dtype, self.lanes))
        if self.shortcut:
            self.shortcut.survey_left(whole, k.size)

    def multiply(self, row: Value, column: Value, k: Span, slot: Value) -> None:
        def step(state: State, left: Value, right: Value, position: Value) -> State:
            return fold.step(state, fold.term(left, right, balanced), position, fold.careful)

        fold, pending = self.fold, Variable(constant(1, BOOL))
        for tile in self.shortcut.attempt(row, column, k) if self.shortcut else ():
            self._add_to_totals(tile, slot + row, column, k)
            pending.value = constant(0, BOOL)
        with when(pending.value):
            balanced = fold.balanced(fold.careful, self.lanes)
            self._add_to_totals(self.panels.fold(row, column, k, fold.start(self.lanes), step), slot + row, column, k)

    def _add_to_totals(self, tile: Tile, row: Value, column: Value, k: Span) -> None:
        for first in branches(k.start == 0):
            for r, states in enumerate(tile):
                for v, state in enumerate(states):
                    places = [totals.at(row + r, column + v * self.lanes) for totals in self.totals]
                    merged = state if first else self.fold.merge([at.load(self.lanes) for at in places], state)
                    for at, part in zip(places, merged):
                        at.store(part)

    def finish(self, strip: Span, columns: Span, slot: Value) -> None:
        for i in loop(0, strip.size):
            for j, count in chunks(0, columns.size, self.lanes):
                state = [totals.at(slot + i, j).load(self.lanes) for totals in self.totals]
                self.write(state, strip.start + i, columns.start + j, count)


class _Dots(_Operands, stream.Dots):
    """The right operand arrives transposed, so that its rows run along K."""

    group = 4

    def __init__(self, arguments: Arguments, recipe: Recipe) -> None:
        super().__init__(arguments, recipe)
        self.step = self.lanes

    def start(self) -> State:
        return self.fold.start(self.group * self.lanes)

    def advance(self, state: State, row: Value, columns: list[Value], k: Value, count: Value | None) -> State:
        fold, lanes, positions = self.fold, self.lanes, self.fold.recipe.position
        left = self.for_each(self.left.load(row, k, lanes, count).astype(self.dtype))
        right = concatenate([self.right.load(column, k, lanes, count) for column in columns]).astype(self.dtype)
        position = self.for_each(k.astype(positions) + constant(range(lanes), positions))
        new = fold.step(state, fold.term(left, right, fold.careful), position, fold.careful)
        return new if count is None else [where(self.for_each(first_lanes(count, lanes)), *x) for x in zip(new, state)]

    def merge(self, first: State, second: State) -> State:
        return self.fold.merge(first, second)

    def finish(self, state: State, row: Value, column: Value, count: Value | None) -> None:
        self.write(state, row, column, count)


@lru_cache(maxsize=1024)
def _swaps(target: Target, itemsize: int, m: int, n: int, out: Layout) -> bool:
    """Whether to compute the transposed product. Vectors run along rows, which should be long and dense."""
    return n < m if min(m, n) <= max(_FEW, target.lanes(itemsize) // 2) else out.columns_dense


def multiply(algebra: Algebra, slots: np.ndarray, a: np.ndarray, b: np.ndarray, outs: Sequence[np.ndarray]) -> None:
    """Write the product, and the witnesses if there are two `outs`. All have the same batch shape, and no size is 0."""
    (m, n), k, members = outs[0].shape[-2:], a.shape[-1], math.prod(a.shape[:-2])
    swapped = _swaps(targets.current(), algebra.result.itemsize, m, n, layout(outs[0]))
    if swapped:
        a, b, outs, m, n = b.mT, a.mT, [out.mT for out in outs], n, m
    position = np.dtype("int32") if algebra.result.itemsize == 4 and k < 1 << 30 else INDEX
    results, right = tuple(map(layout, outs)), layout(b)
    if m <= _FEW and k >= 16 and (right.columns_dense or n <= _FEW):
        recipe = Recipe(algebra, layout(a), layout(b.mT), results, swapped, position)
        stream.multiply(_Dots, recipe, (slots, a, b.mT, *outs), (), (m, n, k), k * b.itemsize, members)
    else:
        needed = ceiling(n * algebra.result.itemsize, targets.current().vector_bytes)
        vectors = needed if needed <= 2 and m > _FEW else 4
        recipe = Recipe(algebra, layout(a), right, results, swapped, position, m <= _FEW, vectors)
        nest.multiply(_Numbers, recipe, (slots, a, b, *outs), (), (m, n, k), members)
