"""Two-dimensional convolution over ±1."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from oddmul import arrays, cpu
from oddmul.binary.products import result_for
from oddmul.bits import reading
from oddmul.cpu import convolution, narrow_convolution
from oddmul.window import Window


def pair(value: Any, name: str, lowest: int) -> tuple[int, int]:
    """A setting for height and width, given once or for each."""
    if type(value) is tuple and len(value) == 2 and all(type(x) is int and lowest <= x < 2**31 for x in value):
        return value  # as a layer holds it
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, 2):
        raise ValueError(f"{name} is {value!r}; pass one number, or one each for height and width")
    down, across = (arrays.to_integer(values[i], name, lowest) for i in (0, -1))
    if max(down, across) >= 2**31:
        raise ValueError(f"{name} is {value!r}; pass less than 2**31")
    return down, across


def movement(taps: Sequence[int], stride: Any, padding: Any, dilation: Any) -> list[int]:
    """Check the settings, and list the two strides, dilations, paddings before and paddings after."""
    stride, dilation = pair(stride, "stride", 1), pair(dilation, "dilation", 1)
    if not isinstance(padding, str):
        return [*stride, *dilation, *pair(padding, "padding", 0) * 2]
    if padding != "valid" and (padding != "same" or stride != (1, 1)):
        raise ValueError(f'padding is {padding!r}; pass numbers, "valid", or "same" with a stride of 1')
    totals = [step * (count - 1) * (padding == "same") for step, count in zip(dilation, taps)]
    return [*stride, *dilation, *(total // 2 for total in totals), *(total - total // 2 for total in totals)]


def windows(sizes: Sequence[int], taps: Sequence[int], moves: list[int]) -> tuple[Window, Window]:
    """Down, and across."""
    return Window(sizes[0], taps[0], *moves[::2]), Window(sizes[1], taps[1], *moves[1::2])


def check_shapes(x: tuple[int, ...], weights: tuple[int, ...], moves: list[int], groups: int) -> None:
    if len(x) not in (3, 4):
        raise ValueError(f"x has shape {x}; it must be (batch, channels, height, width), or one image of those")
    if x[-3] != weights[1] * groups or weights[0] % groups:
        raise ValueError(
            f"x has shape {x}, weights has shape {weights} and groups is {groups}; the groups must share out "
            f"the {weights[0]} filters evenly, and x needs {weights[1]} channels for each group"
        )
    if 0 in x[-2:] or any(window.steps < 1 for window in windows(x[-2:], weights[2:], moves)):
        raise ValueError(f"x has shape {x}, which is smaller than a filter of shape {weights[2:]}; pad it")


def _kernels(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return convolution
    from oddmul.gpu import convolution as on_gpu

    return on_gpu


def pack_filters(weights: Any, name: str, rule: str) -> Any:
    """From values (filters, channels, height, width) to bytes (filters, height, width, channels / 8)."""
    reading.require_signed(weights, name, rule)
    packed = _kernels(weights).pack_channels(weights, 1, rule)
    return reading.refuse(weights, name, rule) if packed is None else packed[:, 0]


def convolve(x: Any, rule: str, filters: Any, groups: int, moves: list[int], out: Any, *affine: Any) -> None:
    """Write the convolution of a batch with packed filters, optionally times a scale and plus a bias for each."""
    reading.require_signed(x, "x", rule)
    channels, kernels, both = x.shape[1] // groups, _kernels(x), windows(x.shape[2:], filters.shape[1:3], moves)
    if 0 in out.shape or not channels:
        out[...] = 0
        return
    if kernels is convolution and narrow_convolution.suits(len(x) * groups, channels, len(filters) // groups, *both):
        kernels, images = narrow_convolution, convolution.pack_planes(x, rule)
    else:
        images = kernels.pack_channels(x, groups, rule)
    if images is None:
        reading.refuse(x, "x", rule)
    kernels.conv2d(images, filters, channels, both, out, *affine)


@arrays.untraced
def conv2d(
    x: Any,
    weights: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    dtype: Any = None,
    out: Any = None,
    progress: bool = False,
) -> Any:
    """As `torch.nn.functional.conv2d`, for arrays or tensors of ±1, giving int32. Padding counts as 0.

    `x` has shape (batch, channels, height, width), or is one such image, and `weights` has shape
    (filters, channels / groups, height, width). The other options are as for `matmul`.
    """
    tensor = arrays.is_tensor(x) or arrays.is_tensor(weights)
    device = arrays.gpu_of(x=x, weights=weights, out=out) if tensor else None
    x, weights = arrays.to_memory(x, "x"), arrays.to_memory(weights, "weights")
    if weights.ndim != 4 or 0 in weights.shape[2:]:
        raise ValueError(
            f"weights has shape {tuple(weights.shape)}; it must be (filters, channels / groups, height, width)"
        )
    moves, terms = movement(weights.shape[2:], stride, padding, dilation), math.prod(weights.shape[1:])
    groups = arrays.to_integer(groups, "groups", 1)
    check_shapes(tuple(x.shape), tuple(weights.shape), moves, groups)
    shape = *x.shape[:-3], len(weights), *(w.steps for w in windows(x.shape[-2:], weights.shape[2:], moves))
    result, deliver = result_for("signs", shape, dtype, out, terms, tensor, x, weights)
    with cpu.running(progress and not device, math.prod(shape) * terms, tensor):
        images, batch = (x, result) if x.ndim == 4 else (x[None], result[None])
        convolve(images, "units", pack_filters(weights, "weights", "units"), groups, moves, batch)
    return deliver()
