"""Reductions on Dask arrays: a state for each block, a tree that combines states, and then the results."""

import itertools
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from oddmul.dask import graphs, operands
from oddmul.reduce import Reducer, Stages, layout


def _record(stages: Stages) -> np.dtype:
    """A block holds the parts of its states as fields."""
    return np.dtype([(f"part{i}", dtype) for i, dtype in enumerate(stages.state_dtypes)], align=True)


def _parts(block: np.ndarray) -> list[np.ndarray]:
    return [block[name] for name in block.dtype.names or ()]


def _block(stages: Stages, states: tuple[np.ndarray, ...]) -> np.ndarray:
    block = np.empty(states[0].shape, _record(stages))
    for part, state in zip(_parts(block), states):
        part[...] = state
    return block


def _read(stages: Stages, extent: layout.Extent, arity: int, *blocks: np.ndarray) -> np.ndarray:
    starts = dict(zip(extent.axes, blocks[arity:]))
    start = tuple(starts[axis].item() if axis in starts else 0 for axis in range(len(extent.whole)))
    return _block(stages, stages.read(*blocks[:arity], axis=extent.axes, start=start, shape=extent.whole))


def _combine(stages: Stages, blocks: list[np.ndarray]) -> np.ndarray:
    return _block(stages, stages.combine([np.stack(parts) for parts in zip(*map(_parts, blocks))], axis=0))[0]


def _write(stages: Stages, count: int, which: int, block: np.ndarray) -> np.ndarray:
    results = stages.write(_parts(block), count)
    return results[which] if stages.several else results


def reduce(x: Any, reduction: Reducer, axis: Any = None, *, keepdims: bool = False, **options: Any) -> Any:
    """A reduction of a Dask array, as a lazy Dask array, or a tuple of them if it has several results.

    Args:
        x: An array in any chunks, or a tuple of arrays that broadcast if the reduction reads several.
        reduction: Your own `Reduction`, or a built-in one such as `oddmul.reduce.var`.
        axis, keepdims: As in NumPy.
        options: Those of a built-in reduction, such as `ddof`.
    """
    if not isinstance(reduction, Reducer):
        raise TypeError(f"reduction is {reduction!r}; pass a Reduction, or one such as om.reduce.sum")
    if refused := options.keys() & {"out", "progress"}:
        raise TypeError(f"{min(refused)} is not an option of a lazy array; use da.store, or Dask's own progress bar")
    given = x if reduction.arity > 1 and isinstance(x, tuple | list) else [x]
    if len(given) != reduction.arity:
        raise TypeError(f"x holds {len(given)} arrays; pass a tuple of {reduction.arity}, as the reduction reads")
    inputs = [operands.as_array(array, "x") for array in given]
    extent = layout.extent(tuple(array.shape for array in inputs), layout.hashable_axis(axis), True)
    stages = reduction.stages(*(array.dtype for array in inputs), **options)
    stages.write([np.empty(0, dtype) for dtype in stages.state_dtypes], extent.length)  # may refuse an empty axis
    inputs = da.broadcast_arrays(*inputs)
    chunks = dict(enumerate(inputs[0].chunks))
    starts = [graphs.numbers([0, *itertools.accumulate(chunks[i][:-1])], i) for i in extent.axes]
    states = graphs.blockwise(
        "reduce",
        partial(_read, stages, extent, len(inputs)),
        _record(stages),
        chunks | {i: (1,) * len(chunks[i]) for i in extent.axes},
        *((array, list(chunks)) for array in inputs),
        *(starts if stages.uses_position else ()),
    )
    states = graphs.tree(partial(_combine, stages), states, extent.axes)
    results = [
        graphs.each("write", partial(_write, stages, extent.length, which), dtype, states)
        for which, dtype in enumerate(stages.result_dtypes)
    ]
    results = results if keepdims else [result.squeeze(extent.axes) for result in results]
    return tuple(results) if stages.several else results[0]
