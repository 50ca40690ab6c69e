"""Exact search by Hamming distance or Tanimoto similarity."""

import numbers
from typing import Any

import numpy as np

from oddmul import arrays, cpu
from oddmul.binary.products import as_rows
from oddmul.bits.matrix import gpu_of
from oddmul.cpu import search
from oddmul.packed import Packed


def _run(name: str, progress: bool, work: int, tensor: bool, tanimoto: bool, queries: Packed, *rest: Any) -> list:
    """Call a back end's search, and give what the user is to get."""
    if queries.device:
        from oddmul.gpu import search as on_gpu

        keys, *places = getattr(on_gpu, name)(tanimoto, queries, *rest)
        return [keys.abs() if tanimoto else keys.int(), *places]
    with cpu.running(progress, work, tensor):
        return [arrays.outward(x, tensor) for x in getattr(search, name)(tanimoto, queries, *rest)]


@arrays.untraced
def nearest(queries: Any, database: Any, k: int, metric: str = "hamming", *, progress: bool = False) -> tuple[Any, Any]:
    """The `k` rows of `database` closest to each query: scores and int64 indices, best first, ties by lowest index.

    Args:
        queries, database: As for `hamming`. One query may be a vector, and then so are the results.
        k: At most the number of rows in the database.
        metric: "hamming", for int32 distances, or "tanimoto", for float64 similarities.
        progress: Show a progress bar.
    """
    if metric not in ("hamming", "tanimoto"):
        raise ValueError(f'metric is {metric!r}; choose "hamming" or "tanimoto"')
    queries, database = as_rows(queries=queries, database=database)
    (m, bits), n, k = queries._packed.shape, database._packed.shape[0], arrays.to_integer(k, "k", 0)
    if k > n:
        raise ValueError(f"k is {k}, but the database has only {n} rows")
    if tensor := queries._tensor or database._tensor:
        gpu_of(queries=queries, database=database)
    operands = metric == "tanimoto", queries._packed, database._packed, k
    scores, indices = _run("nearest", progress, m * n * bits, tensor, *operands)
    return (scores, indices) if queries.ndim == 2 else (scores[0], indices[0])


@arrays.untraced
def within(
    queries: Any,
    database: Any = None,
    *,
    max_distance: float | None = None,
    min_similarity: float | None = None,
    progress: bool = False,
) -> tuple[Any, Any, Any]:
    """All close pairs, as query rows, database rows and scores, sorted by query and then by database row.

    Args:
        queries, database: As for `hamming`. With no database, the pairs are those i < j among the queries.
        max_distance: Keep Hamming distances up to and including this, as int32.
        min_similarity: Or keep Tanimoto similarities from this up, as float64.
        progress: Show a progress bar.
    """
    tanimoto = min_similarity is not None
    if tanimoto == (max_distance is not None):
        raise ValueError("pass exactly one of max_distance, for Hamming, and min_similarity, for Tanimoto")
    name, limit, top = ("min_similarity", min_similarity, 1) if tanimoto else ("max_distance", max_distance, np.inf)
    if not isinstance(limit, numbers.Real):
        raise TypeError(f"{name} is {limit!r}; pass a number")
    if not 0 <= float(limit) <= top:
        raise ValueError(f"{name} is {limit}; pass a number from 0 to {top}")
    matrices = as_rows(queries=queries) if database is None else as_rows(queries=queries, database=database)
    tensor, bits = any(x._tensor for x in matrices), matrices[0].shape[-1]
    device = gpu_of(**dict(zip(("queries", "database"), matrices)))
    # Rows of no bits score as rows of one zero do.
    first, *second = (x._packed if bits else Packed.zeros(x._packed.shape[0], 1, device) for x in matrices)
    work = first.shape[0] * bits * (second[0].shape[0] if second else first.shape[0] // 2)
    operands = tanimoto, first, second[0] if second else None, -float(limit) if tanimoto else float(limit)
    scores, rows, columns = _run("within", progress, work, tensor, *operands)
    return rows, columns, scores
