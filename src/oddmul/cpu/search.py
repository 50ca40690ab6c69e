"""Searches that never form the distance matrix. Keys are as in `filters`: distances, or minus similarities."""

import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from oddmul.cpu import counts, filters, threads
from oddmul.cpu.compile import kernel
from oddmul.cpu.elementary import magnitude
from oddmul.cpu.packing import by_rows
from oddmul.cpu.sinks import FLOAT
from oddmul.cpu.staging import INDEX, index, least, loop
from oddmul.cpu.views import Arguments, Layout
from oddmul.packed import Packed

_ROOM = 1 << filters.RUN_BITS  # pairs
_LENGTH = (1 << filters.LENGTH_BITS) - 1
_LIST_ENTRIES = 1 << 20  # candidates for all the queries that are searched for at once
_SLAB = 4096  # the most queries searched for pairs at once


def _score_dtype(tanimoto: bool, bits: int) -> np.dtype:
    return FLOAT if tanimoto else np.dtype("int32") if bits < 2**31 else INDEX


def _finish(dtype: np.dtype) -> None:
    arguments = Arguments()
    lists, scores, indices = arguments.matrix(Layout(INDEX, 2, True, False)), *map(arguments.pointer, (dtype, INDEX))
    k, per_task = arguments.integers(2)
    for row in loop(*arguments.span(per_task, lists.rows)):
        entries = lists.at(row, 2)
        filters.select(entries, entries[-1], k)
        filters.sort(entries, least(entries[-1], k))
        for i in loop(0, k):
            scores[row * k + i] = magnitude(entries[2 * i].view(FLOAT)).astype(dtype)
            indices[row * k + i] = entries[2 * i + 1]


def _guess(tanimoto: bool, queries: Packed, database: Packed, k: int) -> np.ndarray | None:
    """For each query, a key that its best k very likely reach, from a sample; or None if that would not pay.

    Without it, a list takes in about k log(n / k) candidates.
    """
    (m, bits), n, step = queries.shape, database.shape[0], min(k // 16, 64)
    if step < 4 or n < 4 * k or database.transposed:
        return None
    saved, spent = m * k * math.log(n / k) * 20e-9, 60e-6 + (m + 4) * n * (bits + 128) / step * 2e-12  # seconds
    if saved < spent:
        return None
    sample, expected = database._replace(words=database.words[::step]), k / step
    with threads.weighted(lambda: 0):
        scores = nearest(tanimoto, queries, sample, int(expected + 3 * expected**0.5 + 2))[0][:, -1]
    return -scores if tanimoto else scores


def nearest(
    tanimoto: bool, queries: Packed, database: Packed, k: int, guessing: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Scores and indices of the best k, in order."""
    m, bits = queries.shape
    dtype = _score_dtype(tanimoto, bits)
    if not (m and k and bits):
        return np.zeros((m, k), dtype), np.tile(np.arange(k), (m, 1))
    scores, indices, room = np.empty((m, k), dtype), np.empty((m, k), INDEX), min(2 * k, database.shape[0] + 1)
    slab = max(64, _LIST_ENTRIES // room // 64 * 64)
    for start in range(0, m, slab):
        some = queries if m <= slab else queries.rows(start, start + slab)
        rows = some.shape[0]
        gates, lists = np.full((rows, 2), np.inf), np.zeros((rows, 2 + 2 * room), INDEX)
        if (guess := _guess(tanimoto, some, database, k) if guessing else None) is not None:
            gates[:, 0] = guess
        counts.feed(
            filters.Best, k == 1 and not tanimoto, (gates, lists, np.array([k], INDEX)), some, database, tanimoto
        )
        seconds = rows * k * (4 + k.bit_length()) * 3e-9
        per_task, tasks = threads.share(rows, seconds)
        threads.run(kernel(_finish, dtype), (lists, scores[start:], indices[start:]), (k, per_task), tasks, seconds)
        if guess is not None and len(short := np.flatnonzero(lists[:, 1] < k)):  # the guess was too bold
            again = (whole := by_rows(some))._replace(words=whole.words[short])
            with threads.weighted(lambda: 0):
                scores[start + short], indices[start + short] = nearest(tanimoto, again, database, k, False)
    return scores, indices


def _rows(bits: Packed, start: int, stop: int) -> Packed:
    skip = start % 64 * bits.transposed
    return by_rows(bits.rows(start - skip, stop)).rows(skip, stop - start + skip) if skip else bits.rows(start, stop)


class _Piece(NamedTuple):
    """What `filters.Close` found in some whole rows of the distance matrix, or in part of one."""

    codes: np.ndarray  # in order
    spans: np.ndarray  # likewise
    columns: np.ndarray
    scores: np.ndarray
    corner: tuple[int, int]


def _pieces(tanimoto: bool, queries: Packed, database: Packed | None, limit: float) -> Iterator[_Piece]:
    """A piece's area follows from how many pairs the last one held, so that they fit the room and no step is long."""
    others = queries if database is None else database
    (m, bits), n, i, j = queries.shape, others.shape[0], 0, 0
    most = _SLAB if database is not None else min(_SLAB, 256 * (1 + m // 4096))  # little lies below the diagonal
    area, room, dtype = most * n, min(_ROOM, m * n), _score_dtype(tanimoto, bits)
    (codes, spans), columns, scores = np.empty((2, room), INDEX), np.empty(0, filters.COLUMN), np.empty(0, dtype)
    while i < m and n:
        first = j or (i // 64 * 64 if database is None else 0)
        width = min(n - first, max(64, area // 64 * 64), 1 << filters.COLUMN_BITS)
        height = 1 if j or first + width < n else max(1, min(m - i, most, area // width))
        if len(columns) < room:  # several pieces share an allocation, since large ones get their pages quicker
            columns, scores = (np.empty(min(4 * room, m * n + room), x.dtype) for x in (columns, scores))
        found = np.array([0, 0, room, i - first if database is None else -height], INDEX)
        operands = _rows(queries, i, i + height), others.rows(first, first + width)
        share = 1 - (height / 2 + i - first) / width if database is None and height > 1 else 1  # above the diagonal
        with threads.weighted(lambda: share * (found[0] <= room)):  # noqa: B023
            counts.feed(
                filters.Close,
                dtype,
                (np.array([limit], FLOAT), found, codes, spans, columns, scores),
                *operands,
                tanimoto,
            )
        pairs, runs = found[:2].tolist()
        if pairs > room:
            area = height * width // 8
            continue
        ordered = np.sort(codes[:runs])
        yield _Piece(ordered, spans[ordered & (1 << filters.RUN_BITS) - 1], columns[:pairs], scores[:pairs], (i, first))
        columns, scores = columns[pairs:], scores[pairs:]
        area = min(8 * area, most * n, height * width * room // (2 * pairs) if pairs else most * n)
        i, j = (i, first + width) if first + width < n else (i + height, 0)


def _unfold(dtype: np.dtype) -> None:
    arguments = Arguments()
    codes, spans, columns, scores, ends = map(arguments.pointer, (INDEX, INDEX, filters.COLUMN, dtype, INDEX))
    results, (top, left) = list(map(arguments.pointer, (dtype, INDEX, INDEX))), arguments.integers(2)
    for run in loop(*arguments.span(*arguments.integers(2))):
        row, first, length = (
            codes[run] >> filters.COLUMN_BITS + filters.RUN_BITS,
            spans[run] >> filters.LENGTH_BITS,
            spans[run] & _LENGTH,
        )
        places = [result + (ends[run] - length) for result in results]
        for i in loop(0, length):
            for at, value in zip(places, (scores[first + i], top + row, left + index(columns[first + i]))):
                at[i] = value


def within(tanimoto: bool, queries: Packed, database: Packed | None, limit: float) -> list[np.ndarray]:
    """Scores, rows and columns of the pairs whose key is at most `limit`, in order."""
    pieces, dtype = deque(_pieces(tanimoto, queries, database, limit)), _score_dtype(tanimoto, queries.shape[1])
    results, done = [np.empty(sum(len(x.scores) for x in pieces), kind) for kind in (dtype, INDEX, INDEX)], 0
    while pieces:  # each is freed as the results fill up
        *arrays, corner = piece = pieces.popleft()
        arrays += [done + (piece.spans & _LENGTH).cumsum(), *results]
        size, tasks = threads.share(len(piece.codes), seconds := len(piece.scores) * 4e-9)
        threads.run(kernel(_unfold, dtype), arrays, (*corner, size, len(piece.codes)), tasks, seconds)
        done += len(piece.scores)
    return results
