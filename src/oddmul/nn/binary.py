"""Layers whose inputs and weights are taken as signs."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from oddmul import arrays, cpu
from oddmul.binary import convolution as checks
from oddmul.bits import reading
from oddmul.cpu import convolution, packing
from oddmul.packed import Packed


def sign(x: Tensor) -> Tensor:
    """+1 where `x >= 0` and -1 elsewhere. Gradients pass straight through where `abs(x) <= 1`."""
    clipped = x.where(x.abs() <= 1, x.detach().clamp(-1, 1))
    return (x >= 0).to(x.dtype) * 2 - 1 + (clipped - clipped.detach())


def _bytes(x: Tensor, name: str) -> Tensor:
    """Signs, with the second axis moved last and packed."""
    values = arrays.to_numpy(x, name)
    with cpu.running(tensors=True):
        if x.ndim == 2:
            return torch.from_numpy(packing.by_rows(reading.pack(values, values, name, "signs")).words)
        return torch.from_numpy(np.ascontiguousarray(checks.pack_channels(values, 1, name, "signs")[:, 0]))


@torch.library.custom_op("oddmul::pack_signs", mutates_args=())
def _pack(weight: Tensor) -> Tensor:
    return _bytes(weight, "weight")


@_pack.register_fake
def _(weight: Tensor) -> Tensor:
    return weight.new_empty((len(weight), *weight.shape[2:], (weight.shape[1] + 7) // 8), dtype=torch.uint8)


def _vectors(scale: Tensor, bias: Tensor) -> list[np.ndarray]:
    return [np.ascontiguousarray(arrays.to_numpy(x, "the layer")) for x in (scale, bias)]


@torch.library.custom_op("oddmul::binary_linear", mutates_args=())
def _linear(x: Tensor, packed: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    affine, bits = _vectors(scale, bias), x.shape[1]
    out = np.empty((len(x), len(packed)), affine[0].dtype)
    if out.size:
        with cpu.running(tensors=True):
            convolution.linear(Packed(_bytes(x, "x").numpy(), bits), Packed(packed.numpy(), bits), out, *affine)
    return torch.from_numpy(out)


@_linear.register_fake
def _(x: Tensor, packed: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return scale.new_empty((x.shape[0], len(packed)))


def _windows(x: Tensor, packed: Tensor, settings: list[int]) -> list[convolution.Window]:
    """`settings` is two strides, two paddings, two dilations and the groups."""
    return [convolution.Window(x.shape[2 + i], packed.shape[1 + i], *settings[i:6:2]) for i in range(2)]


@torch.library.custom_op("oddmul::binary_conv2d", mutates_args=())
def _conv2d(x: Tensor, packed: Tensor, scale: Tensor, bias: Tensor, settings: list[int]) -> Tensor:
    affine, moves, groups = _vectors(scale, bias), _windows(x, packed, settings), settings[6]
    out = np.empty((len(x), len(packed), *(window.steps for window in moves)), affine[0].dtype)
    if out.size:
        with cpu.running(tensors=True):
            images = checks.pack_channels(arrays.to_numpy(x, "x"), groups, "x", "signs")
            convolution.conv2d(images, packed.contiguous().numpy(), x.shape[1] // groups, moves, out, *affine)
    return torch.from_numpy(out)


@_conv2d.register_fake
def _(x: Tensor, packed: Tensor, scale: Tensor, bias: Tensor, settings: list[int]) -> Tensor:
    return scale.new_empty((x.shape[0], len(packed), *(window.steps for window in _windows(x, packed, settings))))


class _BinaryLayer(nn.Module):
    """`sign(x)` times `sign(weight)`, then a learned scale and a bias for each output channel."""

    weight: Any
    packed_weight: Any

    def __init__(self, shape: tuple[int, ...], bias: bool, **where: Any) -> None:
        super().__init__()
        self.weight_shape = shape
        self.weight = nn.Parameter(torch.empty(shape, **where))
        self.scale = nn.Parameter(torch.empty(shape[0], **where))
        self.bias = nn.Parameter(torch.empty(shape[0], **where)) if bias else None
        self.register_buffer("packed_weight", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        spread = math.prod(self.weight_shape[1:]) ** -0.5
        nn.init.uniform_(self.weight, -spread, spread)
        nn.init.constant_(self.scale, spread)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def freeze(self) -> None:
        """Keep only the packed signs of the weights, a 32nd of their size, in place of `weight`."""
        if self.weight is not None:
            self.packed_weight, self.weight = _pack(self.weight.detach().cpu()).to(self.weight.device), None

    def _load_from_state_dict(self, state: dict, prefix: str, *rest: Any) -> None:
        """Either kind of checkpoint loads into either kind of layer, which ends up frozen if one of them was."""
        if prefix + "packed_weight" in state:
            self.freeze()
        elif self.weight is None and prefix + "weight" in state and state[prefix + "weight"].shape == self.weight_shape:
            state[prefix + "packed_weight"] = _pack(state.pop(prefix + "weight").detach().cpu())
        super()._load_from_state_dict(state, prefix, *rest)

    def _signs(self) -> Tensor:
        if self.weight is not None:
            return sign(self.weight)
        shifts = torch.arange(8, dtype=torch.uint8, device=self.packed_weight.device)
        bits = (self.packed_weight[..., None] >> shifts & 1).flatten(-2)[..., : self.weight_shape[1]]
        return bits.movedim(-1, 1).to(self.scale.dtype) * 2 - 1

    def _packed_operands(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
        """The weights, scale and bias for the packed kernels, where those can be used: for inference on the CPU."""
        learns = torch.is_grad_enabled() and (x.requires_grad or self.weight is not None or self.training)
        if learns or not x.is_cpu or self.scale.dtype not in (torch.float32, torch.float64):
            return None
        # Live weights are packed afresh each time, since torch cannot tell of every write to them.
        packed = self.packed_weight if self.weight is None else _pack(self.weight.detach())
        return packed, self.scale.detach(), torch.zeros_like(self.scale) if self.bias is None else self.bias.detach()

    def _in_floats(self, product: Any, x: Tensor, spatial: int) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):  # narrow floats would round the counts
            y = product(sign(x).to(self.scale.dtype), self._signs())
        shape = (-1, *[1] * spatial)
        return y * self.scale.view(shape) if self.bias is None else y * self.scale.view(shape) + self.bias.view(shape)


class BinaryLinear(_BinaryLayer):
    """`sign(x) @ sign(weight).T * scale + bias`, with the arguments of `torch.nn.Linear`."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        shape = arrays.to_integer(out_features, "out_features", 1), arrays.to_integer(in_features, "in_features", 1)
        super().__init__(shape, bias, device=device, dtype=dtype)
        self.out_features, self.in_features = shape

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"x has shape {tuple(x.shape)}; this layer takes {self.in_features} features")
        if operands := self._packed_operands(x):
            return _linear(x.detach().reshape(-1, self.in_features), *operands).view(*x.shape[:-1], self.out_features)
        return self._in_floats(nn.functional.linear, x, 0)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, frozen={self.weight is None}"


class BinaryConv2d(_BinaryLayer):
    """`conv2d(sign(x), sign(weight)) * scale + bias`, with the arguments of `torch.nn.Conv2d`. Padding counts as 0."""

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
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        sizes = {"in_channels": in_channels, "out_channels": out_channels, "groups": groups}
        if any(
            arrays.to_integer(size, name, 1) % arrays.to_integer(groups, "groups", 1) for name, size in sizes.items()
        ):
            raise ValueError(f"groups is {groups}; it must divide in_channels and out_channels")
        taps = checks.pair(kernel_size, "kernel_size", 1)
        super().__init__((out_channels, in_channels // groups, *taps), bias, device=device, dtype=dtype)
        self.in_channels, self.out_channels, self.kernel_size, self.groups = in_channels, out_channels, taps, groups
        self.stride, self.padding = checks.pair(stride, "stride", 1), checks.pair(padding, "padding", 0)
        self.dilation = checks.pair(dilation, "dilation", 1)

    def forward(self, x: Tensor) -> Tensor:
        settings = self.stride, self.padding, self.dilation, self.groups
        checks.windows(tuple(x.shape), self.weight_shape, *settings)
        if operands := self._packed_operands(x):
            y = _conv2d(
                x.detach() if x.ndim == 4 else x.detach()[None], *operands, [*sum(settings[:3], ()), self.groups]
            )
            return y if x.ndim == 4 else y[0]
        return self._in_floats(lambda signs, weight: nn.functional.conv2d(signs, weight, None, *settings), x, 2)

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation", "groups"
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {settings}, frozen={self.weight is None}"


def freeze(model: nn.Module) -> nn.Module:
    """Make `model` ready to deploy: in evaluation mode, with only packed weights in its binary layers."""
    for layer in model.modules():
        if isinstance(layer, _BinaryLayer):
            layer.freeze()
    return model.eval()
