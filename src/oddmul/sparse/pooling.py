"""Pooling over a rulebook, and its gradient."""

from typing import Any

import numpy as np

from oddmul import cpu
from oddmul.arrays import untraced
from oddmul.cpu.sparse import channels
from oddmul.sparse.checks import any_tensor, converted, matrix, result
from oddmul.sparse.pairs import Pairs
from oddmul.sparse.rulebook import Rulebook, require_rulebook


@untraced
def pool(features: Any, rulebook: Rulebook, how: str = "max") -> Any:
    """The "max", "mean" or "sum" of the input rows that are paired with each output row; 0 if there are none."""
    require_pooling(rulebook, how)
    x, tensor = matrix(features, "features", rulebook.inputs), any_tensor(features)
    with cpu.running(tensors=tensor):
        return result(fold(how, x, rulebook.forward, rulebook.outputs), tensor)


@untraced
def pool_backward(features: Any, rulebook: Rulebook, gradient: Any, how: str = "max") -> Any:
    """The gradient of `pool`'s features. Inputs that tie for a maximum each get its whole gradient."""
    require_pooling(rulebook, how)
    x, tensor = matrix(features, "features", rulebook.inputs), any_tensor(features, gradient)
    g = matrix(gradient, "gradient", rulebook.outputs, x.shape[1], x.dtype)
    with cpu.running(tensors=tensor):
        pooled = fold(how, x, rulebook.forward, rulebook.outputs) if how == "max" else g
        return result(unfold(how, x, pooled, g, rulebook.backward), tensor)


def require_pooling(rulebook: Any, how: Any) -> None:
    require_rulebook(rulebook)
    if how not in ("max", "mean", "sum"):
        raise ValueError(f'how is {how!r}; pass "max", "mean" or "sum"')


def fold(how: Any, features: np.ndarray, pairs: Pairs, rows: int, *others: np.ndarray) -> np.ndarray:
    """`pool`, for checked operands."""
    if not (rows and features.size):
        return np.zeros((rows, features.shape[1]), features.dtype)
    return channels.fold(how, np.ascontiguousarray(features), pairs, rows, *map(np.ascontiguousarray, others))


def unfold(how: str, features: np.ndarray, pooled: np.ndarray, gradient: np.ndarray, backward: Pairs) -> np.ndarray:
    """`pool_backward`, for checked operands. Only a maximum needs the values of `features` and `pooled`."""
    gradient = converted(gradient, features.dtype)
    if how == "max":
        return fold("winners", gradient, backward, len(features), features, pooled)
    if how == "mean":
        counts = np.bincount(backward.listed()[:, 0], minlength=len(gradient)).astype(np.int64, copy=False)
        return fold("shares", gradient, backward, len(features), counts)
    return fold("sum", gradient, backward, len(features))
