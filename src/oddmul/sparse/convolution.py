"""Convolution over a rulebook, and its gradients."""

import math
from typing import Any, NamedTuple

from oddmul.arrays import to_integer, untraced
from oddmul.sparse.checks import any_tensor, floats, kernels, require_rows, result, running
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
    require_rulebook(rulebook, features=features, weights=weights, bias=bias)
    tensor = any_tensor(features, weights, bias)
    x, w, b = floats(features, "features"), floats(weights, "weights"), None if bias is None else floats(bias, "bias")
    w = grouped(w, x.shape, None if b is None else b.shape, rulebook, groups)
    with running(x, tensor, progress, rulebook.forward.work):
        return result(kernels(x).multiply(x, w, b, rulebook.forward, rulebook.outputs), tensor)


@untraced
def conv_backward(
    features: Any, weights: Any, rulebook: Rulebook, gradient: Any, *, groups: int = 1, progress: bool = False
) -> Gradients:
    """The gradients of `conv`'s operands, given that of its result. The last two have the dtype of the sums."""
    require_rulebook(rulebook, features=features, weights=weights, gradient=gradient)
    tensor = any_tensor(features, weights, gradient)
    x, given, g = floats(features, "features"), floats(weights, "weights"), floats(gradient, "gradient")
    w = grouped(given, x.shape, None, rulebook, groups)
    require_rows(g.shape, "gradient", rulebook.outputs, given.shape[-1])
    with running(x, tensor, progress, rulebook.forward.work + rulebook.backward.work):
        g = (back_end := kernels(x)).converted(g, x.dtype)
        gradients = (
            back_end.multiply(g, w.swapaxes(2, 3), None, rulebook.backward, rulebook.inputs),
            back_end.correlate(x, g, rulebook.forward, w.shape[1]).swapaxes(1, 2).reshape(given.shape),
            back_end.column_sums(g),
        )
    return Gradients(*(result(array, tensor) for array in gradients))


def grouped(
    weights: Any, features: tuple[int, ...], bias: tuple[int, ...] | None, rulebook: Rulebook, groups: int
) -> Any:
    """Check an array or a tensor against the other shapes, and view it as (offsets, groups, inputs, outputs)."""
    require_rows(features, "features", rulebook.inputs)
    groups, shape, kernel = to_integer(groups, "groups", 1), tuple(weights.shape), rulebook.kernel_size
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
    require_bias(bias, outputs)
    if len(shape) == 3 and groups == 1:  # each view of a tensor costs time in both passes
        return weights[:, None]
    return weights.reshape(offsets, inputs, groups, outputs // groups).swapaxes(1, 2)


def require_bias(shape: tuple[int, ...] | None, outputs: int) -> None:
    if shape is not None and tuple(shape) != (outputs,):
        raise ValueError(f"bias has shape {tuple(shape)}; pass one value for each output channel, as ({outputs},)")
