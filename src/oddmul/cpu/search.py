"""Searches that never form the distance matrix. Keys are as in `sinks`: distances, or minus similarities."""

from collections.abc import Iterator

import numpy as np

from oddmul.cpu import counts, sinks, threads
from oddmul.cpu.compile import kernel
from oddmul.cpu.sinks import FLOAT
from oddmul.cpu.staging import INDEX, loop
from oddmul.cpu.views import Arguments, Layout
from oddmul.packed import Packed

_FIRST_ROOM = 1 << 18  # pairs
_LIST_ENTRIES = 1 << 20  # candidates for all the queries that are searched for at once
_SLAB = 4096  # the most queries searched for pairs at once


def _finish() -> None:
    arguments = Arguments()
    lists, keys, indices = arguments.matrix(Layout(INDEX, 2, True, False)), *map(arguments.pointer, (INDEX, INDEX))
    k, per_task = arguments.integers(2)
    for row in loop(*arguments.span(per_task, lists.rows)):
        entries = lists.at(row, 2)
        sinks.select(entries, entries[-1], k)
        sinks.sort(entries, k)
        for i in loop(0, k):
            keys[row * k + i], indices[row * k + i] = entries[2 * i], entries[2 * i + 1]


def nearest(tanimoto: bool, queries: Packed, database: Packed, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Keys and indices of the best k, in order."""
    m, bits = queries.shape
    if not (m and k and bits):
        return np.zeros((m, k)), np.tile(np.arange(k), (m, 1))
    keys, indices, room = np.empty((m, k)), np.empty((m, k), INDEX), min(2 * k, database.shape[0] + 1)
    slab = max(64, _LIST_ENTRIES // room // 64 * 64)
    for start in range(0, m, slab):
        some = queries if m <= slab else queries.rows(start, start + slab)
        rows = some.shape[0]
        gates, lists = np.full((rows, 2), np.inf), np.zeros((rows, 2 + 2 * room), INDEX)
        counts.feed(sinks.Best, k == 1 and not tanimoto, (gates, lists, np.array([k], INDEX)), some, database, tanimoto)
        seconds = rows * k * (4 + k.bit_length()) * 3e-9
        per_task, tasks = threads.share(rows, seconds)
        threads.run(kernel(_finish), (lists, keys[start:], indices[start:]), (k, per_task), tasks, seconds)
    return keys, indices


def _slabs(tanimoto: bool, queries: Packed, database: Packed | None, limit: float) -> Iterator[list[np.ndarray]]:
    """What `within` gives, for a slab of queries at a time."""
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
                    keys[order].view(FLOAT),
                    rows[order] + start,
                    columns[order] + (start if database is None else 0),
                ]
                break
            room, found[0] = int(found[0]) * 3 // 2, 0  # now the need is known


def within(tanimoto: bool, queries: Packed, database: Packed | None, limit: float) -> list[np.ndarray]:
    """Keys, rows and columns of the pairs whose key is at most `limit`, in order."""
    nothing = [np.empty(0, dtype) for dtype in (FLOAT, INDEX, INDEX)]
    return list(map(np.concatenate, zip(nothing, *_slabs(tanimoto, queries, database, limit))))
