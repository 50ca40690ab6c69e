"""What convolution and pooling layers share: a geometry, and the way from an input's sites to the output's."""

from typing import Any

import torch

from oddmul.arrays import to_integer
from oddmul.sparse import Rulebook
from oddmul.sparse.checks import per_axis
from oddmul.spconv.core import ConvAlgo
from oddmul.spconv.pytorch.core import SparseConvTensor, checked_sites
from oddmul.spconv.pytorch.modules import SparseModule
from oddmul.spconv.pytorch.sites import Geometry, IndiceData, Indices, Sites


class SparseLayer(SparseModule):
    def __init__(
        self,
        ndim: int,
        kernel_size: Any,
        stride: Any,
        padding: Any,
        dilation: Any,
        subm: bool,
        indice_key: Any,
        algo: ConvAlgo | None,
        record_voxel_count: bool,
        name: str | None,
    ) -> None:
        super().__init__(name)
        self.ndim, self.subm, self.indice_key = to_integer(ndim, "ndim", 1), subm, indice_key
        self.kernel_size = list(per_axis(kernel_size, "kernel_size", ndim, 1))
        self.stride = list(per_axis(stride, "stride", ndim, 1))
        self.padding = list(per_axis(padding, "padding", ndim, 0))
        self.dilation = list(per_axis(dilation, "dilation", ndim, 1))
        if subm and not all(size % 2 for size in self.kernel_size):
            raise ValueError(f"kernel_size is {kernel_size!r}; a submanifold layer needs odd sizes")
        self.algo, self.record_voxel_count = algo or ConvAlgo.Native, record_voxel_count
        if record_voxel_count and not subm:
            self.register_buffer("max_num_voxels_during_training", torch.zeros(1, dtype=torch.int32))

    def get_max_num_voxels(self) -> torch.Tensor | None:
        return self._buffers.get("max_num_voxels_during_training")

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation", "indice_key"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _geometry(self) -> Geometry:
        if self.subm:
            return Geometry("submanifold", tuple(self.kernel_size), tuple(self.dilation))
        return Geometry("strided", *map(tuple, (self.kernel_size, self.dilation, self.stride, self.padding)))

    def _route(self, input: SparseConvTensor) -> tuple[Rulebook, SparseConvTensor]:
        """The rulebook, and the output tensor but for its features."""
        sites, geometry, key = checked_sites(input, self.ndim), self._geometry(), self.indice_key
        if (earlier := input.indice_dict.get(key)) and earlier.geometry != geometry:
            raise ValueError(
                f"indice_key is {key!r}, which stands for {earlier.geometry}; this layer has {geometry}, "
                "so give it a key of its own"
            )
        rulebook, outputs = sites.rulebook(geometry)
        out = input.shadow_copy() if outputs is sites else moved(input, outputs)
        if key is not None:
            out.indice_dict = {**input.indice_dict, key: IndiceData(geometry, rulebook, sites, outputs)}
        if (most := self.get_max_num_voxels()) is not None:
            most.clamp_(min=rulebook.outputs)
        return rulebook, out


def moved(input: SparseConvTensor, sites: Sites) -> SparseConvTensor:
    out = input.shadow_copy()
    out._indices, out.spatial_shape = Indices(None, sites), list(sites.shape)
    return out
