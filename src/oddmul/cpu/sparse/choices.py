"""Choose the kernel for a convolution, a pooling or a gradient, and give it operands in the form that it reads."""

import numpy as np

from oddmul.cpu.sparse import channels, products
from oddmul.cpu.sparse.operands import converted, sum_dtype
from oddmul.cpu.sparse.pairs import Pairs


def multiply(features: np.ndarray, weights: np.ndarray, bias: np.ndarray | None, pairs: Pairs, rows: int) -> np.ndarray:
    """The convolution. `weights` is (offsets, groups, inputs, outputs)."""
    (groups, inputs, outputs), dtype = weights.shape[1:], sum_dtype(features.dtype)
    bias = np.zeros(groups * outputs, dtype) if bias is None else converted(bias, dtype)
    if not (rows and weights.size):
        return converted(np.tile(bias, (rows, 1)), features.dtype)
    features = np.ascontiguousarray(features)
    if inputs == outputs == 1:
        return channels.fold("weighted", features, pairs, rows, converted(weights[:, :, 0, 0], dtype), bias[None])
    return products.convolve(features, weights, bias, pairs, rows)


def correlate(features: np.ndarray, gradient: np.ndarray, pairs: Pairs, groups: int) -> np.ndarray:
    """The gradient of the weights."""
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


def fold(how: channels.Kind, features: np.ndarray, pairs: Pairs, rows: int, *others: np.ndarray) -> np.ndarray:
    """The pooling."""
    if not (rows and features.size):
        return np.zeros((rows, features.shape[1]), features.dtype)
    return channels.fold(how, np.ascontiguousarray(features), pairs, rows, *map(np.ascontiguousarray, others))


def unfold(how: str, features: np.ndarray, gradient: np.ndarray, forward: Pairs, backward: Pairs) -> np.ndarray:
    """The gradient of a pooling."""
    gradient = converted(gradient, features.dtype)
    if how == "max":
        pooled = fold("max", features, forward, len(gradient))
        return fold("winners", gradient, backward, len(features), features, pooled)
    if how == "mean":
        counts = np.bincount(backward.listed()[:, 0], minlength=len(gradient)).astype(np.int64, copy=False)
        return fold("shares", gradient, backward, len(features), counts)
    return fold("sum", gradient, backward, len(features))
