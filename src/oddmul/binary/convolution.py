"""Two-dimensional convolution over ±1."""

from typing import Any

import numpy as np

from oddmul import arrays, cpu
from oddmul.binary.products import result_dtype
from oddmul.bits import reading
from oddmul.cpu import convolution
from oddmul.cpu.convolution import Window


def pair(value: Any, name: str, lowest: int) -> tuple[int, int]:
    """A setting for height and width, given once or for each."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, 2):
        raise ValueError(f"{name} is {value!r}; pass one number, or one each for height and width")
    return arrays.to_integer(values[0], name, lowest), arrays.to_integer(values[-1], name, lowest)


def windows(
    x: tuple[int, ...], weights: tuple[int, ...], stride: Any, padding: Any, dilation: Any, groups: int
) -> list[Window]:
    """Check the shapes and settings of a convolution, and say how it moves down and across."""
    if len(x) not in (3, 4):
        raise ValueError(f"x has shape {x}; it must be (batch, channels, height, width), or one image of those")
    if len(weights) != 4 or 0 in weights[2:]:
        raise ValueError(f"weights has shape {weights}; it must be (filters, channels / groups, height, width)")
    if x[-3] != weights[1] * arrays.to_integer(groups, "groups", 1) or weights[0] % groups:
        raise ValueError(
            f"x has shape {x}, weights has shape {weights} and groups is {groups}; the groups must share out "
            f"the {weights[0]} filters evenly, and x needs {weights[1]} channels for each group"
        )
    settings = pair(stride, "stride", 1), pair(padding, "padding", 0), pair(dilation, "dilation", 1)
    result = list(map(Window, x[-2:], weights[2:], *settings))
    if min(window.steps for window in result) < 1:
        raise ValueError(f"x has shape {x}, which is smaller than a filter of shape {weights[2:]}; pad it")
    return result


def pack_channels(x: np.ndarray, groups: int, name: str, rule: str) -> np.ndarray:
    """From values (items, channels, height, width) to bytes (items, groups, height, width, a group's channels / 8)."""
    items, channels, height, width = x.shape
    each, last = channels // groups, x.transpose(0, 2, 3, 1)
    shape = items, groups, height, width, (each + 7) // 8
    if last.flags.c_contiguous and each > 1:
        bits = reading.pack(last.reshape(-1, each), x, name, rule)
        return np.moveaxis(bits.words.reshape(items, height, width, groups, shape[-1]), 3, 1)
    bits = reading.pack(x.reshape(items * channels, height * width), x, name, rule)
    return convolution.channels_last(bits, items * groups, each).reshape(shape)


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
    x, weights = arrays.to_numpy(x, "x"), arrays.to_numpy(weights, "weights")
    moves, terms = windows(x.shape, weights.shape, stride, padding, dilation, groups), int(np.prod(weights.shape[1:]))
    shape = (*x.shape[:-3], len(weights), *(window.steps for window in moves))
    array = None if out is None else arrays.numeric_out(out, shape)
    dtype = result_dtype("signs", dtype, array, terms)
    result = array if array is not None and array.flags.c_contiguous else np.empty(shape, dtype)
    with cpu.running(progress, result.size * terms, tensor):
        images = pack_channels(x if x.ndim == 4 else x[None], groups, "x", "units")
        filters = pack_channels(weights, 1, "weights", "units")[:, 0]
        if result.size and terms:
            convolution.conv2d(images, np.ascontiguousarray(filters), weights.shape[1], moves, result)
        else:
            result[...] = 0
    return arrays.deliver(result, out, array, tensor)
