"""The two kinds of layer that every graph here is made of: a function over blocks, and a tree that joins them."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.core import flatten

from oddmul.cpu import threads

Chunks = tuple[int, ...]
Axes = Sequence[Hashable]


def _on_one_thread(function: Callable[..., Any], *blocks: Any) -> Any:
    """Dask runs a task on each of a worker's cores, so a task must not start threads of its own."""
    with threads.limited(1):
        return function(*blocks)


def blockwise(
    name: str,
    function: Callable[..., Any],
    dtype: Any,
    chunks: dict[Any, Chunks],
    *inputs: tuple[da.Array, Axes],
) -> da.Array:
    """Call `function` on blocks that go together. The result has an axis for each key of `chunks`.

    Inputs must have equally many blocks along an axis, or one, but their sizes need not agree.
    """
    given = {axis for _, axes in inputs for axis in axes}
    return da.blockwise(
        partial(_on_one_thread, function),
        tuple(chunks),
        *(part for array, axes in inputs for part in (array, tuple(axes))),
        token=f"oddmul-{name}",
        meta=np.empty((0,) * len(chunks), dtype),
        adjust_chunks=chunks,
        new_axes={axis: sizes for axis, sizes in chunks.items() if axis not in given},
        align_arrays=False,
        concatenate=True,
    )


def each(name: str, function: Callable[..., Any], dtype: Any, array: da.Array) -> da.Array:
    """Call a function that keeps shapes on each block."""
    return blockwise(name, function, dtype, dict(enumerate(array.chunks)), (array, range(array.ndim)))


def numbers(values: Sequence[int], axis: Hashable) -> tuple[da.Array, Axes]:
    """An input that gives each block along an axis one number, in an array of its own."""
    return da.from_array(np.array(values), 1), [axis]


def shared(array: da.Array) -> da.Array:
    """The same array, behind a layer that stops Dask from computing a block again in each task that reads it."""
    return array.blocks[:]


def _unchanged(block: Any, **_: Any) -> Any:
    return block


def _joined(join: Callable[[list], Any], blocks: Any, **_: Any) -> Any:
    return _on_one_thread(join, list(flatten(blocks)) if isinstance(blocks, list) else [blocks])


def tree(join: Callable[[list], Any], parts: da.Array, axes: tuple[int, ...]) -> da.Array:
    """Join blocks that have size 1 along `axes`, a few neighbours at a time and in order, until one is left."""
    if all(parts.numblocks[axis] == 1 for axis in axes):
        return parts
    options = {"keepdims": True, "concatenate": False, "name": "oddmul-join", "dtype": parts.dtype, "meta": parts._meta}
    return da.reduction(parts, _unchanged, partial(_joined, join), axes, **options)
