"""The steps over points that voxelising needs. `cpu.sparse.points` says what each gives."""

import numpy as np
import torch
from torch import Tensor

from oddmul.gpu.sparse.operands import require_numbering
from oddmul.gpu.sparse.pairs import Pairs, Table


def cells(points: Tensor, batch: Tensor | None, frame: np.ndarray) -> tuple[Tensor, Tensor]:
    require_numbering(len(points))
    origin, size, low, high, first, last = torch.tensor(frame, device=points.device)
    positions = (points - origin) / size
    chosen = ((points >= low) & (points < high) & (positions >= first) & (positions <= last)).all(1).nonzero().view(-1)
    clouds = torch.zeros_like(chosen) if batch is None else batch[chosen]
    return torch.column_stack([clouds, positions[chosen].floor_().clamp_(-(2**62), 2**62).long()]), chosen


def _voxel_of(chosen: Tensor, numbers: Tensor, points: int) -> Tensor:
    return chosen.new_full((points,), -1).index_copy_(0, chosen, numbers.long())


def gather(chosen: Tensor, numbers: Tensor, points: int, voxels: int) -> tuple[Pairs, Tensor, Tensor]:
    table = Table(numbers.long(), chosen.int(), 1, voxels)
    return Pairs(table), _voxel_of(chosen, numbers, points), table.starts.diff()


def deal(points: Tensor, chosen: Tensor, numbers: Tensor, voxels: int, most: int, fill: bool) -> tuple[Tensor, ...]:
    table, places = Table(numbers.long(), chosen, 1, voxels), torch.arange(most, device=points.device)
    counts = table.starts.diff().clamp_(max=most)
    taken = places < counts[:, None]
    packed = torch.where(taken[..., None], points[table.ordered[1][(table.starts[:-1, None] + places) * taken]], 0)
    if fill:
        packed = torch.where(taken[..., None], packed, packed.sum(1, keepdim=True) / counts[:, None, None])
    return packed, counts.int(), _voxel_of(chosen, torch.where(numbers < voxels, numbers, -1), len(points))
