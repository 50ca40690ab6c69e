"""Trees of best paths, grown breadth first from each source along the edges that keep a path best.

Each node joins its tree once, so ties, free edges and free cycles cannot make the predecessors go round.
"""

import numpy as np

from oddmul.algebra import Algebra
from oddmul.cpu import threads
from oddmul.cpu.compile import kernel
from oddmul.cpu.evaluate import NUMPY, Evaluator, saturating
from oddmul.cpu.staging import INDEX, WORD, Value, Variable, chunks, constant, loop, repeat, target, when
from oddmul.cpu.vector import any_lane, first_lanes
from oddmul.cpu.views import Arguments, Layout

NONE = -9999  # as in scipy.sparse.csgraph
_ATTEMPTS = 7


def _grow(algebra: Algebra) -> None:
    """An edge joins node j to the tree if the path along it beats `bounds[j]`, which then becomes unbeatable."""
    arguments, dtype = Arguments(), algebra.result
    evaluate = Evaluator(arguments.pointer(WORD), algebra.multiply)
    edges, best, bounds = (arguments.matrix(Layout(dtype, 2, True, False)) for _ in range(3))
    sources, trees, queues = arguments.pointer(INDEX), arguments.pointer(np.dtype("int32")), arguments.pointer(INDEX)
    n, lanes, minimum = edges.rows, target().lanes(dtype.itemsize), algebra.selection == "minimum"
    operations = saturating(algebra.infinity) if algebra.infinity else NUMPY
    unbeatable = constant(algebra.extremes[0], dtype)
    waiting_counts, queue = arguments.pointer(INDEX), queues + arguments.task * n
    for i in loop(*arguments.span(arguments.integer(), bounds.rows)):
        source, head, tail = sources[i], Variable(0), Variable(1)
        queue[0] = source
        with repeat(lambda: (head.value < tail.value) & (tail.value <= waiting_counts[i])):  # noqa: B023
            k = queue[head.value]
            head.value += 1
            so_far = best.at(source, k).load().splat(lanes)
            for j, count in chunks(0, n, lanes):
                paths, bound = (
                    evaluate(algebra.multiply, (so_far, edges.load(k, j, lanes, count)), operations),
                    bounds.load(i, j, lanes, count),
                )
                joins: Value = paths < bound if minimum else paths > bound
                joins = joins if count is None else joins & first_lanes(count, lanes)
                with when(any_lane(joins), likely=False):
                    for lane in loop(0, lanes):
                        with when(joins.astype("int8")[lane] != 0):
                            bounds.at(i, j + lane).store(unbeatable)
                            trees[i * n + j + lane] = k.astype("int32")
                            queue[tail.value] = j + lane
                            tail.value += 1


def trees(algebra: Algebra, slots: np.ndarray, edges: np.ndarray, best: np.ndarray, zero: np.generic) -> np.ndarray:
    """Predecessors for the closure `best` of `edges`, which are C-contiguous."""
    n, floating = len(best), best.dtype.kind == "f"
    worse, result, sources = (
        1 if algebra.selection == "minimum" else -1,
        np.full(best.shape, NONE, np.int32),
        np.arange(n),
    )
    unbeatable, hopeless = algebra.extremes
    # Sums taken in another order round differently, so where a tree falls short, try again with more slack.
    slack = 4 * np.finfo(best.dtype).eps if algebra.rounds else 0
    for attempt in range(_ATTEMPTS):
        values = best[sources]
        wanted = (values != zero) & (sources[:, None] != np.arange(n))
        with np.errstate(all="ignore"):
            scale = np.abs(values, where=wanted, out=np.zeros_like(values))
            loose = (
                values + worse * slack * (scale.max(1, keepdims=True) if attempt > 1 else scale) if slack else values
            )
            bounds = np.where(wanted, np.nextafter(loose, hopeless) if floating else loose + worse, unbeatable)
        found = np.full(values.shape, NONE, np.int32)
        seconds = len(sources) * n * n * 2e-10
        per_task, tasks = threads.share(len(sources), seconds)
        arrays = slots, edges, best, bounds, sources, found, np.empty((tasks, n), np.int64), wanted.sum(1)
        threads.run(kernel(_grow, algebra), arrays, (per_task,), tasks, seconds, len(sources) * n * n)
        result[sources] = found
        sources, slack = sources[(wanted & (found == NONE)).any(1)], slack * 8
        if not len(sources):
            return result
    raise ValueError(f"the best paths from node {sources[0]} do not form a tree, so `over` has no predecessors here")
