"""The packed forms of the binary layers, as torch operators."""

from typing import Any

import torch
from torch import Tensor

from oddmul import arrays, cpu
from oddmul.binary import convolution as checks
from oddmul.bits import backends, reading
from oddmul.cpu import convolution
from oddmul.nn.operators import operator
from oddmul.packed import Packed

PACKED_TYPES = torch.float32, torch.float64


def _memory(*tensors: Tensor) -> list[Any]:
    return [arrays.to_memory(x.contiguous(), "the layer") for x in tensors]


def _rows(x: Tensor, name: str) -> Packed:
    return backends.by_rows(reading.read_values(x, name, "signs")[0])


def _no_signs(weight: Tensor) -> Tensor:
    return weight.new_empty((len(weight), *weight.shape[2:], (weight.shape[1] + 7) // 8), dtype=torch.uint8)


@operator("pack_signs", _no_signs)
def pack(weight: Tensor) -> Tensor:
    """Signs, with the second axis moved last and packed."""
    with cpu.running(tensors=True):
        if weight.ndim == 2:
            return arrays.to_tensor(_rows(weight, "weight").words)
        return arrays.to_tensor(checks.pack_filters(arrays.to_memory(weight, "weight"), "weight", "signs")).contiguous()


def _require_fit(x: Tensor, packed: Tensor, scale: Tensor, bias: Tensor, channels: int) -> None:
    arrays.gpu_of(x=x, packed_weight=packed, scale=scale, bias=bias)
    fits = packed.dtype == torch.uint8 and packed.ndim == x.ndim and packed.shape[-1] == (channels + 7) // 8 > 0
    if not (fits and scale.shape == bias.shape == packed.shape[:1] and scale.dtype == bias.dtype in PACKED_TYPES):
        found = ", ".join(f"{tuple(t.shape)} of {t.dtype}" for t in (packed, scale, bias))
        raise ValueError(f"the layer's packed weights, scale and bias ({found}) do not fit x of shape {tuple(x.shape)}")


def _linear_result(x: Tensor, packed: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return scale.new_empty((x.shape[0], packed.shape[0]))


@operator("binary_linear", _linear_result)
def linear(x: Tensor, packed: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    _require_fit(x, packed, scale, bias, x.shape[-1])
    result = _linear_result(x, packed, scale, bias)
    out, weights, *affine = _memory(result, packed, scale, bias)
    with cpu.running(tensors=True):
        rows = _rows(x, "x")
        if rows.device:
            from oddmul.gpu import counts

            counts.count("signs", rows, Packed(weights, x.shape[1]), out, *affine)
        elif out.size:
            convolution.linear(rows, Packed(weights, x.shape[1]), out, *affine)
    return result


def _conv2d_result(x: Tensor, packed: Tensor, scale: Tensor, bias: Tensor, moves: list[int], groups: int) -> Tensor:
    steps = (window.steps for window in checks.windows(x.shape[2:], packed.shape[1:3], moves))
    return scale.new_empty((x.shape[0], packed.shape[0], *steps))


@operator("binary_conv2d", _conv2d_result)
def conv2d(x: Tensor, packed: Tensor, scale: Tensor, bias: Tensor, moves: list[int], groups: int) -> Tensor:
    if x.ndim != 4 or groups < 1 or x.shape[1] % groups or packed.shape[0] % groups or len(moves) != 8:
        raise ValueError(f"x has shape {tuple(x.shape)}, which does not fit {groups} groups and the moves {moves}")
    _require_fit(x, packed, scale, bias, x.shape[1] // groups)
    if min(*moves[:4], *packed.shape[1:], *x.shape[2:]) < 1 or min(moves) < 0:
        raise ValueError(f"the moves are {moves}; strides, dilations and sizes start at 1, and paddings at 0")
    result = _conv2d_result(x, packed, scale, bias, moves, groups)
    out, filters, *affine = _memory(result, packed, scale, bias)
    with cpu.running(tensors=True):
        checks.convolve(arrays.to_memory(x, "x"), "signs", filters, groups, moves, out, *affine)
    return result
