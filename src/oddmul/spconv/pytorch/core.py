"""The sparse tensor. Like spconv's, it holds what it is given, and the layers check it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oddmul.arrays import on_gpu, untraced
from oddmul.sparse.checks import require_rows
from oddmul.spconv.pytorch.sites import IndiceData, Indices, Sites

__all__ = ["IndiceData", "SparseConvTensor"]


class SparseConvTensor:
    """`features` has a row for each row of `indices`, which holds a batch number and then coordinates."""

    is_quantized = False

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Sequence[int],
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[Any, IndiceData] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: Any = None,
    ) -> None:
        self.features, self._indices, self.batch_size = features, Indices(indices, None), int(batch_size)
        self.spatial_shape = [int(size) for size in spatial_shape]
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.grid, self.voxel_num, self.benchmark, self.force_algo = grid, voxel_num, benchmark, force_algo
        self.benchmark_record: dict = {}
        self.thrust_allocator = self._timer = None

    @property
    def indices(self) -> Tensor:
        return self._indices.get()

    @indices.setter
    def indices(self, indices: Tensor) -> None:
        self._indices = Indices(indices, self._indices.sites)

    @classmethod
    def from_dense(cls, x: Tensor) -> SparseConvTensor:
        """From (batch, *grid, channels), keeping the sites at which any channel is not 0."""
        present = (x != 0).any(-1)
        return cls(x[present], present.nonzero().int(), x.shape[1:-1], len(x))

    def shadow_copy(self) -> SparseConvTensor:
        """Another tensor that shares this one's members."""
        result = object.__new__(type(self))
        vars(result).update(vars(self))
        return result

    def replace_feature(self, feature: Tensor) -> SparseConvTensor:
        result = self.shadow_copy()
        result.features = feature
        return result

    def select_by_index(self, valid_indices: Tensor) -> SparseConvTensor:
        result = self.replace_feature(self.features[valid_indices])
        result.indices, result.indice_dict = self.indices[valid_indices], {}
        return result

    def minus(self) -> SparseConvTensor:
        return self.replace_feature(-self.features)

    @property
    def spatial_size(self) -> int:
        return math.prod(map(int, self.spatial_shape))

    def find_indice_pair(self, key: Any) -> IndiceData | None:
        return self.indice_dict.get(key)

    @untraced
    def dense(self, channels_first: bool = True) -> Tensor:
        """(batch, channels, *grid), or with channels last. The rows at a repeated site are added."""
        sites, channels = checked_sites(self), self.features.shape[1]
        batch, *axes = sites.rows.long().unbind(1)
        cell = sum(axis * math.prod(sites.shape[i + 1 :]) for i, axis in enumerate(axes))
        size = math.prod(sites.shape)
        if on_gpu(self.features):  # there, only this way of adding has a fixed order
            out = self.features.new_zeros(sites.batch_size * size, channels)
            out = out.index_put_((batch * size + cell,), self.features, True).view(
                sites.batch_size, *sites.shape, channels
            )
            return out.movedim(-1, 1).contiguous() if channels_first else out
        if not channels_first:
            out = self.features.new_zeros(sites.batch_size * size, channels)
            return out.index_add_(0, batch * size + cell, self.features).view(sites.batch_size, *sites.shape, channels)
        places = (batch * (channels * size) + cell) + torch.arange(channels)[:, None] * size
        out = self.features.new_zeros(sites.batch_size * channels * size)
        out.scatter_add_(0, places.flatten(), self.features.T.flatten())
        return out.view(sites.batch_size, channels, *sites.shape)

    def __add__(self, other: SparseConvTensor | Tensor) -> SparseConvTensor:
        return self.replace_feature(self.features + self._addend(other))

    __radd__ = __add__

    def __iadd__(self, other: SparseConvTensor | Tensor) -> SparseConvTensor:
        self.features += self._addend(other)
        return self

    def _addend(self, other: SparseConvTensor | Tensor) -> Tensor:
        return aligned_features([self, other])[1] if isinstance(other, SparseConvTensor) else other

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self.features.shape}]"


def require_sparse(x: Any) -> None:
    if not isinstance(x, SparseConvTensor):
        raise TypeError(f"input is a {type(x).__name__}; pass a SparseConvTensor from oddmul.spconv.pytorch")


def checked_sites(x: Any, ndim: int | None = None) -> Sites:
    require_sparse(x)
    sites = x._indices.checked(tuple(map(int, x.spatial_shape)), int(x.batch_size))
    if ndim not in (None, len(sites.shape)):
        raise ValueError(f"input has spatial_shape {list(sites.shape)}; this layer needs {ndim} dimensions")
    require_rows(x.features.shape, "features", len(sites.rows))
    if x.features.device != sites.rows.device:
        raise ValueError(
            f"features is on {x.features.device} and indices is on {sites.rows.device}; move one with .to()"
        )
    return sites


@untraced
def aligned_features(tensors: Sequence[SparseConvTensor]) -> list[Tensor]:
    """The features of tensors whose rows match."""
    first = tensors[0]
    if not all(x._indices is first._indices or torch.equal(x.indices, first.indices) for x in tensors):
        raise ValueError("these sparse tensors have different indices; add them with functional.sparse_add")
    return [x.features for x in tensors]
