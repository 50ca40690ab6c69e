"""Searches that list only the pairs under a limit, a slab at a time. Keys are distances, or minus similarities."""

import math
from collections.abc import Iterator

import torch

from oddmul.gpu import counts
from oddmul.gpu.counts import Rows
from oddmul.packed import Packed

ROOM = 1 << 20  # pairs listed at a time, unless the results need more
SLAB_BYTES = 1 << 27  # of an operand, which may have to be copied
_GROWTH = 8  # a slab this many times what went before holds about as many times k better rows
_EVERYWHERE = -(2**40)  # a diagonal below all pairs


def _slabs(bits: Packed, big: bool, most: int = 1 << 62) -> Iterator[tuple[int, Rows]]:
    size = max(64, min(most, SLAB_BYTES // (bits.shape[1] // 8 + 32)) // 64 * 64)  # lines are cut between words
    for start in range(0, bits.shape[0], size):
        yield start, counts.as_rows(bits.rows(start, start + size), big)


def _under(tanimoto: bool, x: Rows, y: Rows, limits: torch.Tensor, room: int, diagonal: int = _EVERYWHERE) -> tuple:
    """How many pairs are under their row's limit and, if there was room, their rows, columns and keys, in order."""
    found, n = torch.zeros(1, dtype=torch.int64, device=limits.device), len(y.octets)
    places, keys = found.new_empty(room), limits.new_empty(room)
    out = limits.clamp(max=x.bits + 1), found, places, keys, room, diagonal
    counts.feed("similar" if tanimoto else "close", x, y, out, cells=16)
    if (count := int(found)) > room:
        return count, None
    places, order = places[:count].sort()
    return count, (places // n, places % n, keys[order])


def _merged(keys: torch.Tensor, indices: torch.Tensor, rows: torch.Tensor, *later: torch.Tensor) -> list[torch.Tensor]:
    """The best of each row among those so far and some with later indices. Stable sorts keep ties in order."""
    (m, k), device = keys.shape, keys.device
    rows = torch.cat([torch.arange(m * k, device=device) // k, rows])
    keys, indices = (torch.cat([old.flatten(), new]) for old, new in zip((keys, indices), later))
    order = keys.argsort(stable=True)
    rows, by_row = rows[order].sort(stable=True)
    starts = torch.searchsorted(rows, torch.arange(m, device=device))
    best = order[by_row[starts[:, None] + torch.arange(k, device=device)]]
    return [keys[best], indices[best]]


def _nearest(tanimoto: bool, queries: Rows, database: Packed, k: int) -> list[torch.Tensor]:
    m = len(queries.octets)
    keys = torch.full((m, k), math.inf, dtype=torch.float64, device=database.device)
    indices, room = torch.zeros_like(keys, dtype=torch.int64), max(ROOM, 2 * m * k)
    sure = room // m  # so many rows fit even if all pass
    size = max(k, sure // 16)
    for offset, slab in _slabs(database, database.big):
        done = 0
        while done < len(slab.octets):
            some = slab.part(done, done + size)
            _, pairs = _under(tanimoto, queries, some, keys[:, -1], min(room, m * len(some.octets)))
            if pairs is None:
                size = max(sure, len(some.octets) // 4)
                continue
            keys, indices = _merged(keys, indices, pairs[0], pairs[2], pairs[1] + (offset + done))
            done, size = done + len(some.octets), min(_GROWTH * size, SLAB_BYTES)
    return [keys, indices]


def nearest(tanimoto: bool, queries: Packed, database: Packed, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Keys and indices of the best k, in order."""
    keys = torch.empty((queries.shape[0], k), dtype=torch.float64, device=queries.device)
    indices = torch.empty_like(keys, dtype=torch.int64)
    for start, some in _slabs(queries, database.big, ROOM // (2 * _GROWTH * k)) if k else ():
        part = slice(start, start + len(some.octets))
        keys[part], indices[part] = _nearest(tanimoto, some, database, k)
    return keys, indices


def within(tanimoto: bool, queries: Packed, database: Packed | None, limit: float) -> list[torch.Tensor]:
    """Keys, rows and columns of the pairs whose key is at most `limit`, in order."""
    others, device, room = queries if database is None else database, queries.device, ROOM
    parts = [[torch.empty(0, dtype=dtype, device=device) for dtype in (torch.int64, torch.int64, torch.float64)]]
    for top, x in _slabs(queries, others.big, 1 << 62 if database is not None else max(4096, queries.shape[0] // 16)):
        limits = torch.full((len(x.octets),), math.nextafter(limit, math.inf), dtype=torch.float64, device=device)
        first = top if database is None else 0  # nothing to the left is above the diagonal
        for left, y in _slabs(others.rows(first, others.shape[0]), others.big):
            diagonal = -left if database is None else _EVERYWHERE
            count, pairs = _under(tanimoto, x, y, limits, min(room, len(limits) * len(y.octets)), diagonal)
            if pairs is None:
                room, pairs = _under(tanimoto, x, y, limits, count, diagonal)
            parts.append([pairs[0] + top, pairs[1] + (first + left), pairs[2]])
    rows, columns, keys = map(torch.cat, zip(*parts))
    rows, order = rows.sort(stable=True)
    return [keys[order], rows, columns[order]]
