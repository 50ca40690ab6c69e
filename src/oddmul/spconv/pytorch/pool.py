"""The pooling layers. Absent sites take no part in a maximum or a mean."""

from typing import Any

import torch

from oddmul.arrays import untraced
from oddmul.nn.sparse import pool
from oddmul.sparse import Rulebook
from oddmul.spconv.core import ConvAlgo
from oddmul.spconv.pytorch.core import SparseConvTensor, checked_sites
from oddmul.spconv.pytorch.layer import SparseLayer
from oddmul.spconv.pytorch.modules import SparseModule


class _Pool(SparseLayer):
    how: str

    def __init__(
        self,
        ndim: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        indice_key: Any = None,
        subm: bool = False,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        stride = kernel_size if stride is None else stride
        super().__init__(ndim, kernel_size, stride, padding, dilation, subm, indice_key, algo, record_voxel_count, name)

    @untraced
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        rulebook, out = self._route(input)
        out.features = pool(input.features, rulebook, self.how)
        return out


class SparseMaxPool(_Pool):
    how = "max"


class SparseAvgPool(_Pool):
    how = "mean"


class _FixedPool(_Pool):
    """For a number of dimensions that the class fixes. The stride is the kernel's size unless it is given."""

    ndim: int

    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
        *,
        subm: bool = False,
    ) -> None:
        super().__init__(
            self.ndim, kernel_size, stride, padding, dilation, indice_key, subm, algo, record_voxel_count, name
        )


class _GlobalPool(SparseModule):
    """Gives (batch, channels), with zeros for an empty member of the batch."""

    how: str

    @untraced
    def forward(self, input: SparseConvTensor) -> torch.Tensor:
        sites = checked_sites(input)
        pairs = torch.stack([torch.arange(len(sites.rows), device=sites.rows.device), sites.rows[:, 0].long()], 1)
        return pool(input.features, Rulebook.from_pairs([pairs], len(pairs), sites.batch_size), self.how)


class SparseGlobalMaxPool(_GlobalPool):
    how = "max"


class SparseGlobalAvgPool(_GlobalPool):
    how = "mean"


class SparseMaxPool1d(_FixedPool, SparseMaxPool):
    ndim = 1


class SparseMaxPool2d(_FixedPool, SparseMaxPool):
    ndim = 2


class SparseMaxPool3d(_FixedPool, SparseMaxPool):
    ndim = 3


class SparseMaxPool4d(_FixedPool, SparseMaxPool):
    ndim = 4


class SparseAvgPool1d(_FixedPool, SparseAvgPool):
    ndim = 1


class SparseAvgPool2d(_FixedPool, SparseAvgPool):
    ndim = 2


class SparseAvgPool3d(_FixedPool, SparseAvgPool):
    ndim = 3


class SparseAvgPool4d(_FixedPool, SparseAvgPool):
    ndim = 4
