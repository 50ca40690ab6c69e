"""From points to the voxels that hold them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from oddmul.arrays import gpu_of, is_tensor, untraced
from oddmul.sparse.checks import REACH, any_tensor, floats, integers, kernels, require_rows, result, running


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
    gpu_of(points=points, features=features, batch=batch)
    tensor, positions = any_tensor(points, features, batch), floats(points, "points")
    if positions.ndim != 2 or not 1 <= positions.shape[1] <= 4:
        raise ValueError(f"points has shape {tuple(positions.shape)}; pass rows of 1 to 4 coordinates")
    count, axes = positions.shape
    values = positions if features is None else floats(features, "features")
    require_rows(values.shape, "features", count)
    clouds = None if batch is None else integers(batch, "batch")
    if clouds is not None and clouds.shape != (count,):
        raise ValueError(f"batch has shape {tuple(clouds.shape)}; pass one number for each point, as ({count},)")
    if bounds is not None and not (hasattr(bounds, "__len__") and len(bounds) == 2):
        raise ValueError(f"bounds is {bounds!r}; pass (low, high)")

    back_end, dtype = kernels(positions), np.dtype("float64" if positions.itemsize == 8 else "float32")
    positions = positions if positions.itemsize > 2 else back_end.converted(positions, dtype)
    frame = _frame(size, bounds, axes, dtype)
    with running(positions, tensor):
        sites, chosen, numbers = _occupied(positions, clouds, frame)
        pairs, rows, counts = back_end.gather(chosen, numbers, count, len(sites))
        means = back_end.fold("mean", values, pairs, len(sites))
    return Voxels(*(result(x, tensor) for x in (sites, means, rows, counts)))


def first_points(
    points: Any, origin: Sequence[float], size: Sequence[float], grid: Sequence[int], voxels: int, most: int, fill: bool
) -> tuple[Any, ...]:
    """The first `most` float32 points of the first `voxels` of a grid, whose axes are their first columns.

    It gives those points, the voxels' cells with their axes reversed, how many points each keeps, and each point's
    voxel or -1. Empty places hold 0, or the voxel's mean if `fill`.
    """
    axes, last = len(grid), np.nextafter(np.array(grid, np.float32), 0)
    frame = np.array([origin, size, [-np.inf] * axes, [np.inf] * axes, [0] * axes, last], np.float32)
    sites, chosen, numbers = _occupied(points[:, :axes], None, frame)
    packed, counts, rows = kernels(points).deal(points, chosen, numbers, min(len(sites), voxels), most, fill)
    return packed, kernels(points).converted(sites[:voxels, list(range(axes, 0, -1))], np.dtype("int32")), counts, rows


def _frame(size: Any, bounds: Any, axes: int, dtype: np.dtype) -> np.ndarray:
    """What a back end's `cells` takes."""
    frame = np.repeat(np.array([[0], [0], [np.finfo(dtype).min], [np.inf], [-np.inf], [np.inf]], dtype), axes, axis=1)
    for row, (name, value) in enumerate(
        [("size", size), *(("bounds", end) for end in (() if bounds is None else bounds))], 1
    ):
        numbers = floats(value.tolist() if is_tensor(value) else value, name)
        if numbers.shape not in ((), (1,), (axes,)):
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


def _occupied(points: Any, batch: Any, frame: np.ndarray) -> tuple[Any, ...]:
    """The distinct sites of the points that are kept; then those points, and the site of each."""
    back_end = kernels(points)
    sites, chosen = back_end.cells(points, batch, frame)
    low, high = extent = back_end.extent(sites)
    if (far := max(-min(low), *high)) > REACH:
        raise ValueError(f"points reach voxel {far:.3g}; pass a larger size, or bounds that keep within 2**59 of 0")
    sites, numbers = back_end.unique(sites, extent, np.dtype(np.int32 if far < 2**31 else np.int64))
    return sites, chosen, numbers
