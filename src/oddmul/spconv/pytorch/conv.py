"""The convolution layers. Weights are (output channels, *kernel, input channels / groups)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from oddmul.arrays import to_integer, untraced
from oddmul.nn.sparse import conv, pointwise
from oddmul.sparse import Rulebook
from oddmul.sparse.checks import per_axis
from oddmul.spconv.core import ConvAlgo
from oddmul.spconv.pytorch.core import SparseConvTensor, checked_sites, require_sparse
from oddmul.spconv.pytorch.layer import SparseLayer, moved
from oddmul.spconv.pytorch.sites import Geometry


class SparseConvolution(SparseLayer):
    """`algo`, `fp32_accum` and `large_kernel_fast_algo` choose among spconv's GPU kernels, and mean nothing here."""

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: Any = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        *,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        recording = record_voxel_count and not inverse
        super().__init__(ndim, kernel_size, stride, padding, dilation, subm, indice_key, algo, recording, name)
        self.in_channels = to_integer(in_channels, "in_channels", 1)
        self.out_channels = to_integer(out_channels, "out_channels", 1)
        self.groups = to_integer(groups, "groups", 1)
        self.transposed = transposed
        self.inverse = inverse
        self.fp32_accum = fp32_accum
        self.output_padding = list(per_axis(output_padding, "output_padding", ndim, 0))
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups is {groups}; pass a number that divides {in_channels} and {out_channels} channels"
            )
        self.conv1x1 = math.prod(self.kernel_size) == 1 and (subm or math.prod(self.stride) == 1)
        if self.conv1x1 and not subm and any(self.padding):
            raise ValueError(f"padding is {padding!r}; pass 0 when the kernel size and the stride are 1")
        self.weight_shape = [self.out_channels, *self.kernel_size, self.in_channels // self.groups]
        self.weight = nn.Parameter(torch.empty(self.weight_shape, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(self.out_channels, device=device, dtype=dtype)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As torch's dense convolutions start."""
        bound = math.prod(self.weight_shape[1:]) ** -0.5
        for parameter in self.weight, self.bias:
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        extras = f", groups={self.groups}" * (self.groups > 1) + ", bias=False" * (self.bias is None)
        return f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}{extras}"

    @untraced
    def forward(self, input: SparseConvTensor, add_input: SparseConvTensor | None = None) -> SparseConvTensor:
        if self.conv1x1:  # it reads neither its key nor the indices
            require_sparse(input)
            out = input.replace_feature(pointwise(input.features, self._matrices(), self.bias, groups=self.groups))
        else:
            rulebook, out = self._route(input)
            out.features = conv(input.features, self._matrices(), rulebook, self.bias, groups=self.groups)
        return out if add_input is None else out + add_input

    def _matrices(self) -> Tensor:
        """(offsets, inputs, outputs). spconv reads a 1x1 layer's memory in that order, and checkpoints rely on it."""
        if self.conv1x1 and self.groups == 1:
            return self.weight.reshape(1, self.in_channels, self.out_channels)
        return self.weight.flatten(1, -2).permute(1, 2, 0)

    def _convert_checkpoint(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Version 1 of spconv stored (*kernel, input channels, output channels)."""
        stored, old = state_dict.get(f"{prefix}weight"), [*self.weight_shape[1:], self.out_channels]
        if isinstance(stored, Tensor) and list(stored.shape) == old != self.weight_shape:
            converted = stored.reshape(self.weight_shape) if self.conv1x1 else stored.movedim(-1, 0).contiguous()
            state_dict[f"{prefix}weight"] = converted

    def _geometry(self) -> Geometry:
        geometry = super()._geometry()
        return (
            geometry._replace(kind="transposed", output_padding=tuple(self.output_padding))
            if self.transposed
            else geometry
        )

    def _route(self, input: SparseConvTensor) -> tuple[Rulebook, SparseConvTensor]:
        if not self.inverse:
            return super()._route(input)
        sites, key = checked_sites(input, self.ndim), self.indice_key
        earlier = input.indice_dict.get(key)
        if earlier is None or earlier.geometry.kind == "submanifold":
            raise ValueError(
                f"indice_key is {key!r}; pass the key of a strided or pooling layer that the input has been through"
            )
        if list(earlier.geometry.kernel_size) != list(self.kernel_size):
            raise ValueError(
                f"kernel_size is {self.kernel_size}; pass {list(earlier.geometry.kernel_size)}, as layer {key!r} has"
            )
        if not earlier.outputs.holds(sites.rows):
            raise ValueError(
                f"indices have changed since layer {key!r}; its inverse needs the rows that it gave, in order"
            )
        return earlier.rulebook.inverse(), moved(input, earlier.inputs)


class _SubMConv(SparseConvolution):
    """Outputs lie on the inputs' sites. Stride and padding are ignored."""

    ndim: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = self.ndim, in_channels, out_channels, kernel_size, stride, padding, dilation, groups
        super().__init__(*sizes, bias, subm=True, indice_key=indice_key, algo=algo, fp32_accum=fp32_accum, name=name)


class _SparseConv(SparseConvolution):
    """There is an output wherever the kernel covers an input."""

    ndim: int
    transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = self.ndim, in_channels, out_channels, kernel_size, stride, padding, dilation, groups
        options = {"indice_key": indice_key, "algo": algo, "fp32_accum": fp32_accum, "name": name}
        super().__init__(*sizes, bias, transposed=self.transposed, record_voxel_count=record_voxel_count, **options)


class _SparseConvTranspose(_SparseConv):
    """Each input spreads over the whole kernel."""

    transposed = True


class _SparseInverseConv(SparseConvolution):
    """Goes back to the sites from which the layer with `indice_key` started."""

    ndim: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        indice_key: Any,
        bias: bool = True,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = self.ndim, in_channels, out_channels, kernel_size
        super().__init__(
            *sizes, bias=bias, inverse=True, indice_key=indice_key, algo=algo, fp32_accum=fp32_accum, name=name
        )


class SubMConv1d(_SubMConv):
    ndim = 1


class SubMConv2d(_SubMConv):
    ndim = 2


class SubMConv3d(_SubMConv):
    ndim = 3


class SubMConv4d(_SubMConv):
    ndim = 4


class SparseConv1d(_SparseConv):
    ndim = 1


class SparseConv2d(_SparseConv):
    ndim = 2


class SparseConv3d(_SparseConv):
    ndim = 3


class SparseConv4d(_SparseConv):
    ndim = 4


class SparseConvTranspose1d(_SparseConvTranspose):
    ndim = 1


class SparseConvTranspose2d(_SparseConvTranspose):
    ndim = 2


class SparseConvTranspose3d(_SparseConvTranspose):
    ndim = 3


class SparseConvTranspose4d(_SparseConvTranspose):
    ndim = 4


class SparseInverseConv1d(_SparseInverseConv):
    ndim = 1


class SparseInverseConv2d(_SparseInverseConv):
    ndim = 2


class SparseInverseConv3d(_SparseInverseConv):
    ndim = 3


class SparseInverseConv4d(_SparseInverseConv):
    ndim = 4
