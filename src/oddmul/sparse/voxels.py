"""From points to the voxels that hold them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from oddmul import cpu
from oddmul.arrays import untraced
from oddmul.cpu.sparse import keys, rulebooks
from oddmul.cpu.sparse import points as point_loops
from oddmul.sparse.checks import REACH, any_tensor, converted, floats, integers, require_rows, result
from oddmul.sparse.pairs import Pairs
from oddmul.sparse.pooling import fold


class Voxels(NamedTuple):
    sites: Any  # (voxels, 1 + axes): batch number and coordinates, in the order first seen
    features: Any  # (voxels, channels): the mean over each voxel's points
    rows: Any  # (points,): each point's voxel, or -1 if it was dropped
    counts: Any  # (voxels,): points in each


@untraced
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
    if bounds is not None and not (hasattr(bounds, "__len__") and len(bounds) == 2):
        raise ValueError(f"bounds is {bounds!r}; pass (low, high)")

    positions = positions if positions.itemsize > 2 else converted(positions, np.float32)
    frame = _frame(size, bounds, axes, positions.dtype)
    with cpu.running(tensors=tensor):
        sites, chosen, numbers = _occupied(positions, clouds, frame)
        pairs = np.stack([numbers, chosen], axis=1), np.array([[[0, len(chosen)]]], np.int64)
        means = fold("mean", values, Pairs(*rulebooks.reverse(pairs, len(sites), count)), len(sites))
    rows = np.full(count, -1, np.int64)
    rows[chosen] = numbers
    return Voxels(*(result(x, tensor) for x in (sites, means, rows, np.bincount(numbers, minlength=len(sites)))))


def first_points(
    points: np.ndarray, origin: Sequence[float], size: Sequence[float], grid: Sequence[int], voxels: int, most: int
) -> tuple[np.ndarray, ...]:
    """The first `most` points of the first `voxels` of a grid, whose axes are the points' first columns reversed.

    It gives those points, the voxels' cells, how many points each keeps, and each point's voxel or -1.
    """
    axes = len(grid)
    last = np.nextafter(np.array(grid, points.dtype), 0)
    frame = np.array([origin, size, [-np.inf] * axes, [np.inf] * axes, [0] * axes, last], points.dtype)
    sites, chosen, numbers = _occupied(points[:, axes - 1 :: -1], np.zeros(len(points), np.int64), frame)
    packed, counts, rows = point_loops.deal(points, chosen, numbers, min(len(sites), voxels), most)
    return packed, sites[:voxels, 1:].copy(), counts, rows


def _frame(size: Any, bounds: Any, axes: int, dtype: np.dtype) -> np.ndarray:
    """What `cpu.sparse.points.cells` takes."""
    frame = np.repeat(np.array([[0], [0], [np.finfo(dtype).min], [np.inf], [-np.inf], [np.inf]], dtype), axes, axis=1)
    for row, (name, value) in enumerate(
        [("size", size), *(("bounds", end) for end in (() if bounds is None else bounds))], 1
    ):
        numbers = converted(floats(value, name), np.float64)
        if numbers.shape not in ((1,), (axes,)):
            raise ValueError(f"{name} has {value!r}; pass one number, or one for each of the {axes} axes")
        with np.errstate(over="ignore"):
            frame[row] = numbers
    origin, sizes, low, high = frame[:4]
    if not (np.isfinite(sizes) & (sizes > 0)).all():
        raise ValueError(f"size is {size!r}; pass positive lengths")
    if not (np.isfinite(low) & (low < high)).all():
        raise ValueError(f"bounds is {bounds!r}; pass (low, high), with low finite and below high")
    if bounds is not None:
        origin[:] = low
    return frame


def _occupied(points: np.ndarray, batch: np.ndarray, frame: np.ndarray) -> tuple[np.ndarray, ...]:
    """The distinct sites of the points that are kept; then those points, and the site of each."""
    sites, chosen = point_loops.cells(points, batch, frame)
    low, high = keys.extent(sites)
    if (far := max(-min(low), *high)) > REACH:
        raise ValueError(f"points reach voxel {far:.3g}; pass a larger size, or bounds that keep within 2**59 of 0")
    sites, numbers = keys.unique(sites, keys.Fields(low, high), np.dtype(np.int32 if far < 2**31 else np.int64))
    return sites, chosen, numbers
