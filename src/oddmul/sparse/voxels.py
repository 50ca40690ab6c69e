"""From points to the voxels that hold them."""

from typing import Any, NamedTuple

import numpy as np

from oddmul import cpu
from oddmul.cpu.sparse import keys, rulebooks
from oddmul.cpu.sparse.operands import sum_dtype
from oddmul.sparse.checks import REACH, any_tensor, converted, floats, integers, require_rows, result
from oddmul.sparse.pairs import Pairs
from oddmul.sparse.pooling import fold


class Voxels(NamedTuple):
    sites: Any  # (voxels, 1 + axes): batch number and coordinates, in the order first seen
    features: Any  # (voxels, channels): the mean over each voxel's points
    rows: Any  # (points,): each point's voxel, or -1 if it was dropped
    counts: Any  # (voxels,): points in each


def voxelize(points: Any, size: Any, features: Any = None, *, batch: Any = None, bounds: Any = None) -> Voxels:
    """Put each point in the voxel `floor((point - low) / size)`, and average `features`, or else the points.

    `size` is one length, or one for each axis. `batch` numbers each point's cloud. With `bounds=(low, high)`, only
    points from `low` up to `high` are kept; without, `low` is 0. Points that are not finite are always dropped.
    """
    tensor, positions = any_tensor(points, features, batch), floats(points, "points")
    if positions.ndim != 2 or not 1 <= positions.shape[1] <= 4:
        raise ValueError(f"points has shape {positions.shape}; pass rows of 1 to 4 coordinates")
    count, axes = positions.shape
    values = positions if features is None else floats(features, "features")
    require_rows(values.shape, "features", count)
    clouds = np.zeros(count, np.int32) if batch is None else integers(batch, "batch")
    if clouds.shape != (count,):
        raise ValueError(f"batch has shape {clouds.shape}; pass one number for each point, as ({count},)")
    if bounds is not None and len(bounds) != 2:
        raise ValueError(f"bounds is {bounds!r}; pass (low, high)")

    dtype = sum_dtype(positions.dtype)
    sizes = lengths(size, "size", axes, dtype)
    if not (np.isfinite(sizes) & (sizes > 0)).all():
        raise ValueError(f"size is {size!r}; pass positive lengths")
    columns = converted(positions.T, dtype)
    kept = np.isfinite(columns).all(0)
    with np.errstate(all="ignore"):
        if bounds is not None:
            low, high = (lengths(end, "bounds", axes, dtype) for end in bounds)
            if not (np.isfinite(low) & (low < high)).all():
                raise ValueError(f"bounds is {bounds!r}; pass (low, high), with low finite and below high")
            kept &= ((columns >= low) & (columns < high)).all(0)
            columns = columns - low
        cells = np.floor(columns / sizes)

    with cpu.running(tensors=tensor):
        sites, (chosen, numbers) = occupied(cells, kept, clouds)
        pairs = np.stack([numbers, chosen], axis=1), np.array([[[0, len(chosen)]]], np.int64)
        means = fold("mean", values, Pairs(*rulebooks.reverse(pairs, len(sites), count)), len(sites))
    rows = np.full(count, -1, np.int64)
    rows[chosen] = numbers
    return Voxels(*(result(x, tensor) for x in (sites, means, rows, np.bincount(numbers, minlength=len(sites)))))


def lengths(value: Any, name: str, axes: int, dtype: np.dtype) -> np.ndarray:
    """A column with one number for each axis."""
    array = converted(floats(value, name), np.float64)
    if array.shape not in ((1,), (axes,)):
        raise ValueError(f"{name} has {value!r}; pass one number, or one for each of the {axes} axes")
    with np.errstate(over="ignore"):
        return np.broadcast_to(array.astype(dtype), axes)[:, None]


def occupied(cells: np.ndarray, kept: np.ndarray, clouds: np.ndarray) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
    """The distinct sites of the kept points; then those points, and the site of each. `cells` has a row an axis."""
    chosen = np.flatnonzero(kept)
    columns = [clouds, *cells] if len(chosen) == len(kept) else [column[chosen] for column in (clouds, *cells)]
    far = max(max(-float(column.min(initial=0)), float(column.max(initial=0))) for column in columns)
    if far > REACH:
        raise ValueError(f"points reach voxel {far:.3g}; pass a larger size, or bounds that keep within 2**59 of 0")
    sites, numbers = keys.unique(
        np.stack(columns, axis=1, dtype=np.int32 if far < 2**31 else np.int64, casting="unsafe")
    )
    return sites, (chosen, numbers)


def ranks(numbers: np.ndarray, voxels: int) -> tuple[np.ndarray, np.ndarray]:
    """How many points of its voxel come before each point, and how many each voxel holds."""
    return keys.rank(numbers, voxels)
