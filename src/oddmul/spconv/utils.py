"""Voxelisers that keep each voxel's first few points, with no need of torch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oddmul.arrays import to_integer, untraced
from oddmul.sparse.checks import floats, kernels
from oddmul.sparse.voxels import first_points
from oddmul.spconv.tensorview import Tensor


class Voxeliser:
    """Arguments are in xyz order; `vsize`, `grid_size`, `coors_range` and the indices it gives are in zyx order."""

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
    ) -> None:
        size, ends = np.asarray(vsize_xyz, np.float32), np.asarray(coors_range_xyz, np.float32)
        if size.ndim != 1 or not 1 <= len(size) <= 4 or not (size > 0).all():
            raise ValueError(f"vsize_xyz is {vsize_xyz!r}; pass 1 to 4 positive lengths")
        if ends.shape != (2 * len(size),):
            raise ValueError(f"coors_range_xyz is {coors_range_xyz!r}; pass {len(size)} lows, then as many highs")
        size, (low, high) = size[::-1], ends.reshape(2, -1)[:, ::-1]
        grid = np.floor(((high - low) / size).astype(float) + 0.5)
        if not ((grid > 0) & (grid < 2**31)).all():
            raise ValueError(f"coors_range_xyz is {coors_range_xyz!r}; pass a range of 1 to 2**31 voxels on each axis")
        self.ndim, self.vsize, self.coors_range = len(size), size.tolist(), [*low.tolist(), *high.tolist()]
        self.grid_size = grid.astype(int).tolist()
        self.num_point_features = to_integer(num_point_features, "num_point_features", self.ndim)
        self.max_num_voxels = to_integer(max_num_voxels, "max_num_voxels", 1)
        self.max_num_points_per_voxel = to_integer(max_num_points_per_voxel, "max_num_points_per_voxel", 1)

    @untraced
    def _voxelize(self, given: Any, empty_mean: bool) -> tuple[Any, ...]:
        """Each voxel's points, its indices, how many points it keeps; and each point's voxel, or -1."""
        points, features = floats(given, "points"), self.num_point_features
        if points.ndim != 2 or points.shape[1] != features:
            raise ValueError(f"points has shape {tuple(points.shape)}; pass rows of {features} features")
        grid = self.coors_range[: self.ndim][::-1], self.vsize[::-1], self.grid_size[::-1]
        limits = self.max_num_voxels, self.max_num_points_per_voxel, empty_mean
        return first_points(kernels(points).converted(points, np.dtype("float32")), *grid, *limits)


class Point2VoxelCPU(Voxeliser):
    """It takes arrays or `tensorview` tensors, and gives the latter: voxels, indices, and points in each voxel."""

    def point_to_voxel(self, points: Any, clear_voxels: bool = True) -> tuple[Tensor, ...]:
        return self._views(points, empty_mean=False)

    def point_to_voxel_empty_mean(self, points: Any, clear_voxels: bool = True) -> tuple[Tensor, ...]:
        return self._views(points, empty_mean=True)

    def _views(self, points: Any, empty_mean: bool) -> tuple[Tensor, ...]:
        array = points.numpy_view() if hasattr(points, "numpy_view") else points
        return tuple(map(Tensor, self._voxelize(array, empty_mean)[:3]))


Point2VoxelCPU1d = Point2VoxelCPU2d = Point2VoxelCPU3d = Point2VoxelCPU4d = Point2VoxelCPU
