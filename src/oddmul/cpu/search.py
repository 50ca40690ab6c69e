"""Searches that never form the distance matrix. Keys are as in `sinks`: distances, or minus similarities."""

from collections.abc import Iterator

import numpy as np

from oddmul.cpu import counts, sinks, threads
from oddmul.cpu.compile import kernel
from oddmul.cpu.sinks import FLOAT
from oddmul.cpu.staging import INDEX, loop
from oddmul.cpu.views import Arguments
from oddmul.packed import Packed

_FIRST_ROOM = 1 << 18  # pairs
_SLAB = 4096  # the most queries searched for pairs at once


def _sort_heaps() -> None:
    arguments = Arguments()
    keys, indices = arguments.pointer(FLOAT), arguments.pointer(INDEX)
    rows, k, per_task = arguments.integers(3)
    for row in loop(*arguments.span(per_task, rows)):
        heap = [keys + row * k, indices + row * k]
        for done in loop(1, k):
            last = [at[k - done] for at in heap]
            for at in heap:
                at[k - done] = at[0]
            sinks.replace_worst(heap, k - done, last)


def nearest(tanimoto: bool, queries: Packed, database: Packed, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Keys and indices of the best k, in order."""
    m, bits = queries.shape
    if not (m and k and bits):
        return np.zeros((m, k)), np.tile(np.arange(k), (m, 1))
    keys, indices, gates = np.full((m, k), np.inf), np.zeros((m, k), np.int64), np.zeros((m, 4), np.int64)
    gates[:, 1] = keys[:, 0].view(np.int64)
    counts.feed(sinks.Best, None, (keys, indices, gates), queries, database, tanimoto)
    seconds = m * k * k.bit_length() * 5e-9
    per_task, tasks = threads.share(m, seconds)
    threads.run(kernel(_sort_heaps), (keys, indices), (m, k, per_task), tasks, seconds)
    return keys, indices


def within(tanimoto: bool, queries: Packed, database: Packed | None, limit: float) -> Iterator[list[np.ndarray]]:
    """Rows, columns and keys of the pairs whose key is at most `limit`, in order, a slab of queries at a time."""
    m, room = queries.shape[0], _FIRST_ROOM
    slab = _SLAB if database is not None else min(_SLAB, 256 * (1 + m // 4096))  # little lies below the diagonal
    for start in range(0, m, slab):
        some, others = queries.rows(start, start + slab), queries.rows(start, m) if database is None else database
        size, found = others.shape[0], np.zeros(1, np.int64)
        while size:
            pairs = np.empty((min(room, some.shape[0] * size), 3), np.int64)
            arrays = np.array([limit], FLOAT), found, pairs
            counts.feed(sinks.Close, database is None, arrays, some, others, tanimoto)
            if found[0] <= len(pairs):
                rows, columns, keys = pairs[: found[0]].T
                order = np.argsort(rows * size + columns)
                yield [
                    rows[order] + start,
                    columns[order] + (start if database is None else 0),
                    keys[order].view(FLOAT),
                ]
                break
            room, found[0] = int(found[0]) * 3 // 2, 0  # now the need is known
