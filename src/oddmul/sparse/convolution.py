"""Convolution over a rulebook, and its gradients."""

import math
from typing import Any, NamedTuple

import numpy as np

from oddmul import cpu
from oddmul.arrays import untraced
from oddmul.cpu.sparse import channels, products
from oddmul.cpu.sparse.operands import sum_dtype
from oddmul.sparse.checks import any_tensor, converted, floats, matrix, require_rows, result, whole
from oddmul.sparse.pairs import Pairs
from oddmul.sparse.rulebook import Rulebook, require_rulebook


class Gradients(NamedTuple):
    features: Any
    weights: Any
    bias: Any


@untraced
def conv(
    features: Any, weights: Any, rulebook: Rulebook, bias: Any = None, *, groups: int = 1, progress: bool = False
) -> Any:
    """`out[output] = bias + sum of features[input] @ weights[offset]` over the pairs, in the features' dtype.

    `weights` is (offsets, input channels / groups, output channels); the offsets may be spelt out as the kernel's size.
    """
    tensor = any_tensor(features, weights, bias)
    x, w, b = floats(features, "features"), floats(weights, "weights"), None if bias is None else floats(bias, "bias")
    w = grouped(w, x.shape, None if b is None else b.shape, rulebook, groups)
    with cpu.running(progress, len(rulebook.forward.rows), tensor):
        return result(multiply(x, w, b, rulebook.forward, rulebook.outputs), tensor)


@untraced
def conv_backward(
    features: Any, weights: Any, rulebook: Rulebook, gradient: Any, *, groups: int = 1, progress: bool = False
) -> Gradients:
    """The gradients of `conv`'s operands, given that of its result. The last two have the dtype of the sums."""
    tensor = any_tensor(features, weights, gradient)
    x, given = floats(features, "features"), floats(weights, "weights")
    w = grouped(given, x.shape, None, rulebook, groups)
    g = matrix(gradient, "gradient", rulebook.outputs, given.shape[-1], x.dtype)
    with cpu.running(progress, len(rulebook.forward.rows) + len(rulebook.backward.rows), tensor):
        gradients = (
            multiply(g, w.swapaxes(2, 3), None, rulebook.backward, rulebook.inputs),
            correlate(x, g, rulebook.forward, w.shape[1]).swapaxes(1, 2).reshape(given.shape),
            column_sums(g),
        )
    return Gradients(*(result(array, tensor) for array in gradients))


def grouped(
    weights: Any, features: tuple[int, ...], bias: tuple[int, ...] | None, rulebook: Rulebook, groups: int
) -> Any:
    """Check an array or a tensor against the other shapes, and view it as (offsets, groups, inputs, outputs)."""
    require_rulebook(rulebook)
    require_rows(features, "features", rulebook.inputs)
    groups, shape, kernel = whole(groups, "groups", 1), tuple(weights.shape), rulebook.kernel_size
    offsets = math.prod(kernel)
    if (
        len(shape) < 3
        or math.prod(shape[:-2]) != offsets
        or (len(shape) > 3 and len(kernel) > 1 and shape[:-2] != kernel)
    ):
        raise ValueError(
            f"weights has shape {shape}, and the rulebook's kernel is {kernel} (the first column of sites is the "
            f"batch); pass ({offsets}, input channels / groups, output channels)"
        )
    inputs, outputs = shape[-2:]
    if features[1] != inputs * groups or outputs % groups:
        raise ValueError(
            f"features has {features[1]} channels, weights has shape {shape} and groups is {groups}; "
            "pass weights that end in (input channels / groups, output channels), with groups dividing both"
        )
    if bias is not None and tuple(bias) != (outputs,):
        raise ValueError(f"bias has shape {tuple(bias)}; pass one value for each output channel, as ({outputs},)")
    return weights.reshape(offsets, inputs, groups, outputs // groups).swapaxes(1, 2)


def multiply(features: np.ndarray, weights: np.ndarray, bias: np.ndarray | None, pairs: Pairs, rows: int) -> np.ndarray:
    """`conv`, for checked operands and `grouped` weights."""
    (groups, inputs, outputs), dtype = weights.shape[1:], sum_dtype(features.dtype)
    bias = np.zeros(groups * outputs, dtype) if bias is None else converted(bias, dtype)
    if not (rows and weights.size):
        return converted(np.tile(bias, (rows, 1)), features.dtype)
    features = np.ascontiguousarray(features)
    if inputs == outputs == 1:
        return channels.fold("weighted", features, pairs, rows, converted(weights[:, :, 0, 0], dtype), bias[None])
    return products.convolve(features, weights, bias, pairs, rows)


def correlate(features: np.ndarray, gradient: np.ndarray, pairs: Pairs, groups: int) -> np.ndarray:
    """The gradient of `grouped` weights."""
    shape = len(pairs.groups), groups, features.shape[1] // groups, gradient.shape[1] // groups
    if not (features.size and gradient.size):
        return np.zeros(shape, sum_dtype(features.dtype))
    features, gradient = np.ascontiguousarray(features), converted(gradient, features.dtype)
    if shape[2:] == (1, 1):
        return channels.depthwise_gradient(features, gradient, pairs).reshape(shape)
    return products.weight_gradient(features, gradient, pairs, groups)


def column_sums(gradient: np.ndarray) -> np.ndarray:
    """The gradient of the bias."""
    if not gradient.size:
        return np.zeros(gradient.shape[1], sum_dtype(gradient.dtype))
    return channels.column_sums(np.ascontiguousarray(gradient))
