"""Trees of best paths, from the edges that keep a path best.

Where every node has such an edge from a strictly nearer node, those cannot go round, and many sources are done at once.
Otherwise the tree is grown breadth first. Each node joins it once, so free edges and free cycles do no harm.

Sums taken in another order round differently, so a tree may run out of such edges. Then the one node that comes
nearest to its value joins. Its own best path also leaves the tree somewhere, so it misses by no more than rounding.
"""

import math

import numpy as np

from oddmul.algebra import Algebra
from oddmul.cpu import elementary, threads
from oddmul.cpu.compile import kernel
from oddmul.cpu.evaluate import NUMPY, Evaluator, saturating
from oddmul.cpu.relaxation import SOURCE_BYTES, compressed
from oddmul.cpu.staging import (
    INDEX,
    WORD,
    Value,
    Variable,
    ceiling,
    constant,
    least,
    loop,
    pinned,
    repeat,
    target,
    when,
    where,
)
from oddmul.cpu.vector import fold_lanes
from oddmul.cpu.views import Arguments

NONE = -9999  # as in scipy.sparse.csgraph
_NODE = np.dtype("int32")
_JOINED = -1  # in place of a miss


def _room_types(dtype: np.dtype) -> list[np.dtype]:
    """Of a task's values, parents, misses and queue."""
    return [dtype, *(np.dtype(f"{kind}{dtype.itemsize}") for kind in "if"), INDEX]


class _Trees:
    """The kernel. A task takes blocks of sources."""

    def __init__(self, algebra: Algebra, relative: bool) -> None:
        arguments, self.algebra, self.relative = Arguments(), algebra, relative
        slots, dtype = arguments.pointer(WORD), algebra.result
        self.evaluate, self.zero = Evaluator(slots, algebra.multiply), slots.view(dtype).load()
        self.starts, self.ends, self.weights, self.best, self.trees = map(
            arguments.pointer, (INDEX, INDEX, dtype, dtype, _NODE)
        )
        rooms = list(map(arguments.pointer, _room_types(dtype)))
        self.n, per_task = arguments.integers(2)
        self.width, self.lanes = SOURCE_BYTES // dtype.itemsize, target().lanes(dtype.itemsize)
        sizes = self.n * self.width, self.n * self.width, self.n + self.width, self.n
        self.values, self.parents, self.misses, self.queue = (x + arguments.task * n for x, n in zip(rooms, sizes))
        self.tail, self.waiting, self.failures = Variable(0), Variable(0), Variable(0)
        for block in loop(*arguments.span(per_task, ceiling(self.n, self.width))):
            first, count = block * self.width, least(self.n - block * self.width, self.width)
            self._from_nearer_nodes(first, count)
            for source in loop(first, first + count):
                self.row, self.tree = self.best + source * self.n, self.trees + source * self.n
                self.tree[source], self.waiting.value, found = NONE, 0, Variable(1)
                for j in loop(0, self.n):
                    self.waiting.value += (self.row[j] != self.zero).astype(INDEX)
                    found.value += (self.tree[j] != NONE).astype(INDEX)
                with when(found.value != self.waiting.value):
                    self._grow(source)

    def _better(self, x: Value, y: Value) -> Value:
        return x < y if self.algebra.selection == "minimum" else x > y

    def _path(self, so_far: Value, weight: Value) -> Value:
        operations = saturating(self.algebra.infinity) if self.algebra.infinity else NUMPY
        return self.evaluate(self.algebra.multiply, (so_far, weight), operations)

    def _keeps(self, path: Value, value: Value) -> Value:
        if self.algebra.rounds:
            slack = elementary.magnitude(value) * (4 * np.finfo(value.dtype).eps)
            return (value != self.zero) & ((path == value) | (elementary.magnitude(path - value) <= slack))
        return (value != self.zero) & (path == value)

    def _from_nearer_nodes(self, first: Value, count: Value) -> None:
        n, width, lanes = self.n, self.width, self.lanes
        for j in loop(0, n):
            for lane in loop(0, width):
                self.values[j * width + lane] = self.best[(first + least(lane, count - 1)) * n + j]
                self.parents[j * width + lane] = NONE
        for k in loop(0, n):
            for edge in loop(self.starts[k], self.starts[k + 1]):
                j, weight = self.ends[edge], self.weights[edge].splat(lanes)
                for i in range(0, width, lanes):
                    so_far, value = ((self.values + (node * width + i)).load(lanes) for node in (k, j))
                    leads = self._better(so_far, value) & self._keeps(self._path(so_far, weight), value)
                    at = self.parents + (j * width + i)
                    at.store(pinned(where(leads, k.astype(at.dtype), at.load(lanes))))  # a masked store is slow on AMD
        for start in loop(0, n, 64):
            for lane in loop(0, count):
                for j in loop(start, least(start + 64, n)):
                    self.trees[(first + lane) * n + j] = self.parents[j * width + lane].astype(_NODE)

    def _grow(self, source: Value) -> None:
        """For each node outside the tree, keep the edge that misses the node's value by least."""
        head, self.tail.value = Variable(0), 0
        for j in loop(0, self.n):
            self.misses[j], self.tree[j] = math.inf, NONE
        (self.misses + self.n).store(constant(_JOINED, self.misses.dtype, self.lanes))
        self._join(source, constant(NONE, INDEX))
        with repeat(lambda: (head.value < self.tail.value) & (self.waiting.value > 0)):
            k = self.queue[head.value]
            head.value += 1
            for edge in loop(self.starts[k], self.starts[k + 1]):
                self._try(k, self.ends[edge], self.weights[edge])
            if self.algebra.rounds:
                with when((head.value == self.tail.value) & (self.waiting.value > 0), likely=False):
                    self._join_nearest()
        self.failures.value += self.waiting.value

    def _join(self, node: Value, parent: Value) -> None:
        self.misses[node], self.tree[node], self.queue[self.tail.value] = _JOINED, parent.astype(_NODE), node
        self.tail.value += 1
        self.waiting.value -= (self.row[node] != self.zero).astype(INDEX)

    def _try(self, k: Value, j: Value, weight: Value) -> None:
        path, value, before = self._path(self.row[k], weight), self.row[j], self.misses[j]
        if self.algebra.rounds:
            miss = elementary.magnitude((path - value) / value if self.relative else path - value)
            # A value may underflow to zero while one further on does not, so such nodes can join, but last.
            miss = least(where(value != self.zero, miss, math.inf), np.finfo(miss.dtype).max)
            self.misses[j] = least(miss, before)
            self.parents[j] = where(miss < before, k.astype(self.parents.dtype), self.parents[j])
        with when((before != _JOINED) & self._keeps(path, value), likely=False):
            self._join(j, k)

    def _join_nearest(self) -> None:
        lowest = Variable(constant(math.inf, self.misses.dtype, self.lanes))
        for j in loop(0, self.n, self.lanes):
            misses = (self.misses + j).load(self.lanes)
            lowest.value = least(where(misses == _JOINED, math.inf, misses), lowest.value)
        nearest, node = fold_lanes(least, lowest.value), Variable(0)
        with when(nearest < math.inf):
            with repeat(lambda: self.misses[node.value] != nearest):
                node.value += 1
            self._join(node.value, self.parents[node.value])


def _find(algebra: Algebra, relative: bool) -> Value:
    return _Trees(algebra, relative).failures.value


def _useful(algebra: Algebra, edges: np.ndarray, best: np.ndarray, zero: np.generic, relative: bool) -> np.ndarray:
    """The edges that no path beats by more than rounding could. In most graphs they are few."""
    present = edges != zero
    if np.count_nonzero(present) < 8 * len(edges):
        return present
    if not algebra.rounds:
        return present & (edges == best)
    with np.errstate(all="ignore"):
        size = np.abs(best) if relative else np.abs(best[best != zero]).max()
        return present & ~(np.abs(edges - best) > size * (4 * len(best) * np.finfo(best.dtype).eps))


def trees(algebra: Algebra, slots: np.ndarray, edges: np.ndarray, best: np.ndarray, one: np.generic) -> np.ndarray:
    """Predecessors for the closure `best` of `edges`, which are C-contiguous."""
    n, zero, relative = len(best), slots.view(best.dtype)[0], bool(one == 1)  # products round in proportion
    graph, width = compressed(edges, _useful(algebra, edges, best, zero, relative)), SOURCE_BYTES // best.itemsize
    seconds = n * (len(graph[1]) + 4 * n) * 2e-9
    per_task, tasks = threads.share(ceiling(n, width), seconds)
    sizes = n * width, n * width, n + width, n
    rooms = [np.empty((tasks, size), kind) for size, kind in zip(sizes, _room_types(best.dtype))]
    result, code = np.empty(best.shape, _NODE), kernel(_find, algebra, relative)
    if threads.run(code, (slots, *graph, best, result, *rooms), (n, per_task), tasks, seconds, n**3):
        source = ((result == NONE) & (best != zero)).sum(1).argmax()
        raise ValueError(f"the best paths from node {source} do not form a tree, so `over` has no predecessors here")
    return result
