"""Pooling over a rulebook, and its gradient."""

from typing import Any

from oddmul.arrays import untraced
from oddmul.sparse.checks import any_tensor, floats, kernels, require_rows, result, running
from oddmul.sparse.rulebook import Rulebook, require_rulebook


@untraced
def pool(features: Any, rulebook: Rulebook, how: str = "max") -> Any:
    """The "max", "mean" or "sum" of the input rows that are paired with each output row; 0 if there are none."""
    require_rulebook(rulebook, features=features)
    x, tensor = floats(features, "features"), any_tensor(features)
    require_pooling(x.shape, rulebook, how)
    with running(x, tensor):
        return result(kernels(x).fold(how, x, rulebook.forward, rulebook.outputs), tensor)


@untraced
def pool_backward(features: Any, rulebook: Rulebook, gradient: Any, how: str = "max") -> Any:
    """The gradient of `pool`'s features. Inputs that tie for a maximum each get its whole gradient."""
    require_rulebook(rulebook, features=features, gradient=gradient)
    x, g, tensor = floats(features, "features"), floats(gradient, "gradient"), any_tensor(features, gradient)
    require_pooling(x.shape, rulebook, how)
    require_rows(g.shape, "gradient", rulebook.outputs, x.shape[1])
    with running(x, tensor):
        return result(kernels(x).unfold(how, x, g, rulebook.forward, rulebook.backward), tensor)


def require_pooling(features: tuple[int, ...], rulebook: Rulebook, how: Any) -> None:
    require_rows(features, "features", rulebook.inputs)
    if how not in ("max", "mean", "sum"):
        raise ValueError(f'how is {how!r}; pass "max", "mean" or "sum"')
