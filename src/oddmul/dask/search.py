"""Exact search of a sharded database: the best rows of each shard, then a tree that keeps the best of those."""

import itertools
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from oddmul import arrays, binary
from oddmul.dask import graphs, operands
from oddmul.dask.operands import Form

_NOWHERE = -1  # the index of a place that a shard of fewer than k rows leaves empty


def _search(
    k: int, metric: str, dtype: np.dtype, forms: tuple[Form, Form], bits: int, *blocks: np.ndarray
) -> np.ndarray:
    count, rows, start = (number.item() for number in blocks[2:])
    queries, shard = forms[0].read(blocks[0], count, bits), forms[1].read(blocks[1], rows, bits)
    scores, indices = binary.nearest(queries, shard, min(k, rows), metric)
    found = np.full((1, count, k), np.array((0, _NOWHERE), dtype))
    found["score"][..., :rows], found["index"][..., :rows] = scores, indices + start
    return found


def _best(metric: str, blocks: list[np.ndarray]) -> np.ndarray:
    """Blocks come in the order of their shards, so a stable sort breaks ties by lowest index."""
    found = np.concatenate(blocks, -1)
    keys = np.where(found["index"] == _NOWHERE, np.inf, found["score"] if metric == "hamming" else -found["score"])
    return np.take_along_axis(found, keys.argsort(stable=True)[..., : blocks[0].shape[-1]], -1)


def nearest(
    queries: Any, database: Any, k: int, metric: str = "hamming", *, max_bytes: int | None = None
) -> tuple[da.Array, da.Array]:
    """As `oddmul.binary.nearest`, with lazy Dask arrays of scores and indices. Compute the two together.

    Each chunk of the database's rows is a shard, and is searched where it lies. The operands and `max_bytes` are as
    for `matmul`.
    """
    queries, database = operands.as_packed(queries, "queries"), operands.as_packed(database, "database")
    if database.ndim != 2 or queries.shape[-1] != database.shape[-1]:
        raise ValueError(
            f"queries has shape {queries.shape} and database has shape {database.shape}; "
            "pass rows of bits, all of one length, and the database as a matrix"
        )
    (size, bits), k = database.shape, arrays.to_integer(k, "k", 0)
    if k > size:
        raise ValueError(f"k is {k}, but the database has only {size} rows")
    nothing = np.empty((0, bits), np.uint8)
    dtype = np.dtype([("score", binary.nearest(nothing, nothing, 0, metric)[0].dtype), ("index", np.int64)])
    # The queries and the shards are cut apart, since no block holds a score for every pair.
    groups, shards = (
        operands.fitted((x.chunks[0], (1,), (1,)), (x.aligns[0], 1, 1), (row_bytes, 1, 1), max_bytes)[0]
        for x, row_bytes in ((queries, max(bits / 8, k * dtype.itemsize, 1)), (database, max(bits / 8, 1)))
    )
    found = graphs.blockwise(
        "nearest",
        partial(_search, k, metric, dtype, (queries.form, database.form), bits),
        dtype,
        {"d": (1,) * len(shards), "q": groups, "b": (k,)},
        queries.cut(groups, (bits,), "qb"),
        database.cut(shards, (bits,), "db"),
        graphs.numbers(groups, "q"),
        graphs.numbers(shards, "d"),
        graphs.numbers([0, *itertools.accumulate(shards[:-1])], "d"),
    )
    best = graphs.tree(partial(_best, metric), found, (0,))[(0,) * (3 - queries.ndim)]
    return best["score"], best["index"]
