"""From points to voxels, and from voxels' results back to points."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oddmul.arrays import untraced
from oddmul.sparse.checks import result
from oddmul.spconv.utils import Voxeliser


class PointToVoxel(Voxeliser):
    """Gives each voxel's first points, its zyx indices, and how many points it keeps, on the points' device."""

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: Any = "cpu",
    ) -> None:
        super().__init__(vsize_xyz, coors_range_xyz, num_point_features, max_num_voxels, max_num_points_per_voxel)
        self.device = torch.device(device)

    def __call__(self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False) -> tuple[Tensor, ...]:
        return self.generate_voxel_with_id(pc, clear_voxels, empty_mean)[:3]

    @untraced
    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, ...]:
        """Also each point's voxel, or -1."""
        return tuple(result(x, True) for x in self._voxelize(pc, empty_mean))


def gather_features_by_pc_voxel_id(seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0) -> Tensor:
    """Each point's row of its voxel's features, or `invalid_value` for a point with no voxel."""
    filler = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    return torch.cat([seg_res_features, filler])[pc_voxel_id]
