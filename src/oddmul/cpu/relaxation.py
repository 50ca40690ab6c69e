"""Best paths in a sparse graph: Bellman and Ford's method, with a source in each vector lane.

It needs no order among values, so it serves every algebra that has a closure. It gives up where the dense method
would be quicker, as it does on any cycle that improves a path.
"""

import operator

import numpy as np

from oddmul.algebra import Algebra
from oddmul.cpu import threads
from oddmul.cpu.compile import kernel
from oddmul.cpu.evaluate import NUMPY, Evaluator, saturating
from oddmul.cpu.staging import INDEX, WORD, Value, Variable, ceiling, least, loop, repeat, target, when, where
from oddmul.cpu.vector import any_lane, tree
from oddmul.cpu.views import Arguments

SOURCE_BYTES = 256  # of sources that travel together
_DEARER = 6  # terms of a dense product that cost as much as one here, on Zen 3
_VISITS = 6  # of each node, in a graph that is kind


def _relax(algebra: Algebra) -> None:
    arguments, dtype = Arguments(), algebra.result
    slots = arguments.pointer(WORD)
    evaluate, zero = Evaluator(slots, algebra.multiply, algebra.add), slots.view(dtype).load()
    operations = saturating(algebra.infinity) if algebra.infinity else NUMPY
    starts, ends, weights, paths, values, queue, queued, failed = map(
        arguments.pointer, (INDEX, INDEX, dtype, dtype, dtype, INDEX, INDEX, INDEX)
    )
    n, allowance, per_task = arguments.integers(3)
    width, lanes = SOURCE_BYTES // dtype.itemsize, target().lanes(dtype.itemsize)
    values += arguments.task * n * width
    queue, queued = queue + arguments.task * (n + 1), queued + arguments.task * n

    def after(place: Value) -> Value:
        return where(place == n, 0, place + 1)

    for block in loop(*arguments.span(per_task, ceiling(n, width)), until=lambda: failed.load_shared() != 0):
        first, count = block * width, least(n - block * width, width)
        for place in loop(0, n * width, lanes):
            (values + place).store(zero.splat(lanes))
        for lane in loop(0, count):
            source = first + lane
            values[source * width + lane], queue[lane], queued[source] = paths[source * (n + 1)], source, 1
        head, tail, left = Variable(0), Variable(count), Variable(allowance)
        with repeat(lambda: (head.value != tail.value) & (left.value > 0)):  # noqa: B023
            k = queue[head.value]
            head.value, queued[k] = after(head.value), 0
            left.value -= starts[k + 1] - starts[k] + 1
            so_far = [(values + (k * width + i)).load(lanes) for i in range(0, width, lanes)]
            for edge in loop(starts[k], starts[k + 1]):
                j, weight, changes = ends[edge], weights[edge].splat(lanes), []
                for i, before in zip(range(0, width, lanes), so_far):
                    at = values + (j * width + i)
                    old, path = at.load(lanes), evaluate(algebra.multiply, (before, weight), operations)
                    at.store(new := evaluate(algebra.add, (old, path), operations))
                    changes.append(new != old)
                changed = any_lane(tree(operator.or_, changes)).astype(INDEX)
                queue[tail.value] = j  # the ring always has a free place, and this needs no branch
                tail.value = where(changed > queued[j], after(tail.value), tail.value)
                queued[j] |= changed
        with when(head.value != tail.value):
            failed.exchange(1)
        for start in loop(0, n, 64):
            for lane in loop(0, count):
                for j in loop(start, least(start + 64, n)):
                    paths[(first + lane) * n + j] = values[j * width + lane]


def compressed(edges: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where each node's chosen edges start, then their ends and their weights."""
    n, places = len(edges), np.flatnonzero(chosen)
    return np.searchsorted(places, np.arange(n + 1) * n), places % n, edges.ravel()[places]


def closure(algebra: Algebra, slots: np.ndarray, edges: np.ndarray, one: np.generic) -> np.ndarray | None:
    """The closure of C-contiguous `edges`, or None if the dense method should find it."""
    n, present = len(edges), edges != slots.view(edges.dtype)[0]
    allowance = int(n * n / _DEARER)
    if (np.count_nonzero(present) + n) * _VISITS > allowance:
        return None
    graph = compressed(edges, present)
    paths, failed, width = np.empty_like(edges), np.zeros(1, INDEX), SOURCE_BYTES // edges.itemsize
    np.fill_diagonal(paths, one)
    blocks, code = ceiling(n, width), kernel(_relax, algebra)
    seconds = blocks * (len(graph[1]) + n) * _VISITS * 2e-8
    per_task, tasks = threads.share(blocks, seconds)
    rooms = np.empty((tasks, n, width), edges.dtype), np.empty((tasks, n + 1), INDEX), np.zeros((tasks, n), INDEX)
    threads.run(code, (slots, *graph, paths, *rooms, failed), (n, allowance, per_task), tasks, seconds, n**3)
    if failed[0] or (paths.diagonal() != one).any():
        threads.report(-(n**3))
        return None
    return paths
