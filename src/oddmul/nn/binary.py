"""Layers whose inputs and weights are taken as signs."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from oddmul import arrays
from oddmul.binary import convolution as checks
from oddmul.nn import binary_operators as operators

_PADDING_MODES = "zeros", "reflect", "replicate", "circular"


def sign(x: Tensor) -> Tensor:
    """+1 where `x >= 0` and -1 elsewhere. Gradients pass straight through where `abs(x) <= 1`."""
    clipped = x.where(x.abs() <= 1, x.detach().clamp(-1, 1))
    return (x >= 0).to(x.dtype) * 2 - 1 + (clipped - clipped.detach())


def _packed(weight: Tensor) -> Tensor:
    has_kernel = weight.is_meta or arrays.on_gpu(weight)
    return operators.pack(weight.detach() if has_kernel else weight.detach().cpu()).to(weight.device)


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
        self.register_buffer("packed_channels", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        spread = math.prod(self.weight_shape[1:]) ** -0.5
        if self.weight is not None:
            nn.init.uniform_(self.weight, -spread, spread)
        nn.init.constant_(self.scale, spread)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def freeze(self) -> None:
        """Keep only the packed signs of the weights, a 32nd of their size, in place of `weight`."""
        if self.weight is not None:
            self._keep(_packed(self.weight))

    def _keep(self, packed: Tensor) -> None:
        """Packed bytes do not tell how many channels they hold, so an empty tensor's shape does."""
        self.weight, self.packed_weight = None, packed
        self.packed_channels = packed.new_empty((0, self.weight_shape[1]))

    def _apply(self, change: Any, recurse: bool = True) -> Any:
        """`type()` converts every buffer, but packed bits must only move."""
        packed = self.packed_weight
        super()._apply(change, recurse)
        if packed is not None and self.packed_weight.dtype != torch.uint8:
            self.packed_weight = packed.to(self.packed_weight.device)
        return self

    def _load_from_state_dict(self, state: dict, prefix: str, *rest: Any) -> None:
        """Either kind of checkpoint loads into either kind of layer, which ends up frozen if one of them was."""
        weight, packed, channels = (state.get(prefix + name) for name in ("weight", "packed_weight", "packed_channels"))
        if packed is not None:
            filters, width, *taps = self.weight_shape
            wanted = (filters, *taps, (width + 7) // 8), torch.uint8, width
            found = tuple(packed.shape), packed.dtype, width if channels is None else channels.shape[-1]
            if found != wanted:
                rest[-1].append(
                    f"{prefix}packed_weight has shape, dtype and channels {found}; this layer needs {wanted}"
                )
                return
            if self.weight is not None:
                self._keep(torch.zeros_like(packed, device=self.weight.device))
        elif self.weight is None and weight is not None and weight.shape == self.weight_shape:
            state[prefix + "packed_weight"] = packed = _packed(state.pop(prefix + "weight"))
            state[prefix + "packed_channels"] = packed.new_empty((0, self.weight_shape[1]))
        super()._load_from_state_dict(state, prefix, *rest)

    def _signs(self) -> Tensor:
        if self.weight is not None:
            return sign(self.weight)
        shifts = torch.arange(8, dtype=torch.uint8, device=self.packed_weight.device)
        bits = (self.packed_weight[..., None] >> shifts & 1).flatten(-2)[..., : self.weight_shape[1]]
        return bits.movedim(-1, 1).to(self.scale.dtype) * 2 - 1

    def _packed_operands(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
        """The weights, scale and bias for the packed kernels, where those can be used: for inference."""
        weight, scale, bias = self.weight, self.scale, self.bias  # a module is slow to find each
        learns = weight is not None or self.training
        if not torch.jit.is_tracing():  # which traces again without gradients, and must find the same graph
            learns = torch.is_grad_enabled() and (learns or x.requires_grad)
        learns = learns or any(arrays.has_tangent(t) for t in (x, weight, scale, bias))
        if learns or not (x.is_cpu or arrays.on_gpu(x)) or scale.dtype not in operators.PACKED_TYPES:
            return None
        # Live weights are packed afresh each time, since torch cannot tell of every write to them.
        packed = self.packed_weight if weight is None else operators.pack(weight.detach())
        return packed, scale.detach(), torch.zeros_like(scale) if bias is None else bias.detach()

    def _in_floats(self, product: Any, x: Tensor, spatial: int) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):  # narrow floats would round the counts
            y = product(sign(x).to(self.scale.dtype), self._signs())
        if spatial:  # cuDNN may convolve by Winograd's method or FFT, and a count of 0 must not gain a sign
            y = y + (y.detach().round() - y.detach())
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
            y = operators.linear(x.detach() if x.ndim == 2 else x.detach().reshape(-1, self.in_features), *operands)
            return y if x.ndim == 2 else y.view(*x.shape[:-1], self.out_features)
        return self._in_floats(nn.functional.linear, x, 0)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, frozen={self.weight is None}"


class BinaryConv2d(_BinaryLayer):
    """`conv2d(sign(x), sign(weight)) * scale + bias`, with the arguments of `torch.nn.Conv2d`. Zeros count as 0."""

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
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        sizes = {"in_channels": in_channels, "out_channels": out_channels, "groups": groups}
        in_channels, out_channels, groups = (arrays.to_integer(size, name, 1) for name, size in sizes.items())
        if in_channels % groups or out_channels % groups:
            raise ValueError(f"groups is {groups}; it must divide in_channels and out_channels")
        taps = checks.pair(kernel_size, "kernel_size", 1)
        super().__init__((out_channels, in_channels // groups, *taps), bias, device=device, dtype=dtype)
        self.in_channels, self.out_channels, self.kernel_size, self.groups = in_channels, out_channels, taps, groups
        if padding_mode not in _PADDING_MODES:
            raise ValueError(f"padding_mode is {padding_mode!r}; choose one of {', '.join(map(repr, _PADDING_MODES))}")
        self.stride, self.dilation = checks.pair(stride, "stride", 1), checks.pair(dilation, "dilation", 1)
        self.padding = padding if isinstance(padding, str) else checks.pair(padding, "padding", 0)
        self.padding_mode = padding_mode
        checks.movement(taps, stride, padding, dilation)

    def forward(self, x: Tensor) -> Tensor:
        padding, moves = self.padding, checks.movement(self.kernel_size, self.stride, self.padding, self.dilation)
        checks.check_shapes(tuple(x.shape), self.weight_shape, moves, self.groups)
        if self.padding_mode != "zeros":
            x = nn.functional.pad(x, (*moves[5::2], *moves[4::2]), self.padding_mode)
            padding, moves = (0, 0), [*moves[:4], 0, 0, 0, 0]
        if operands := self._packed_operands(x):
            y = operators.conv2d(x.detach() if x.ndim == 4 else x.detach()[None], *operands, moves, self.groups)
            return y if x.ndim == 4 else y[0]
        settings = None, self.stride, padding, self.dilation, self.groups
        return self._in_floats(lambda signs, weight: nn.functional.conv2d(signs, weight, *settings), x, 2)

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation", "groups", "padding_mode"
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {settings}, frozen={self.weight is None}"


def freeze(model: nn.Module) -> nn.Module:
    """Make `model` ready to deploy: in evaluation mode, with only packed weights in its binary layers."""
    for layer in model.modules():
        if isinstance(layer, _BinaryLayer):
            layer.freeze()
    return model.eval()
