"""Sparse convolution and pooling as torch operators, with gradients.

Each is made once, and called in two ways. Traced code calls it in `torch.ops.oddmul`, where the first six arguments are
a CPU rulebook taken apart. Eager code skips torch's dispatcher, which would add up to 0.1 ms to each layer.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oddmul.arrays import to_integer, untraced, wants_gradients
from oddmul.nn.operators import is_traced
from oddmul.sparse import Rulebook, convolution, pooling
from oddmul.sparse.checks import floats, kernels, require_rows, result, running
from oddmul.sparse.rulebook import identity, put_together, require_rulebook, require_sound

__all__ = ["conv", "pointwise", "pool"]

_DTYPES = torch.float32, torch.float64, torch.bfloat16, torch.float16
_RULEBOOK = "Tensor rows, Tensor groups, Tensor back_rows, Tensor back_groups, SymInt inputs, SymInt outputs"


def conv(
    features: Tensor, weights: Tensor, rulebook: Rulebook, bias: Tensor | None = None, *, groups: int = 1
) -> Tensor:
    """`oddmul.sparse.conv`, with gradients. Under autocast, the features take its dtype."""
    weights = _grouped(features, weights, rulebook, bias, groups)
    if torch.is_autocast_enabled(features.device.type) and features.dtype != torch.float64:
        features = features.to(torch.get_autocast_dtype(features.device.type))
    return _conv(rulebook, features, weights, bias)


@untraced
def pointwise(features: Tensor, weights: Tensor, bias: Tensor | None = None, *, groups: int = 1) -> Tensor:
    """`conv` with a kernel of one offset, at which each row meets itself. So it needs no rulebook."""
    _require_floats(features=features)
    rulebook = identity(floats(features, "features"))
    if rulebook.device is None or groups != 1:
        return conv(features, weights, rulebook, bias, groups=groups)
    weights = _grouped(features, weights, rulebook, bias, 1)[0, 0].to(features.dtype)
    return torch.nn.functional.linear(features, weights.T, None if bias is None else bias.to(features.dtype))


def pool(features: Tensor, rulebook: Rulebook, how: str = "max") -> Tensor:
    """`oddmul.sparse.pool`, with a gradient."""
    _require_operands(rulebook, features=features)
    pooling.require_pooling(features.shape, rulebook, how)
    return _pool(rulebook, features, how)


def _grouped(features: Tensor, weights: Tensor, rulebook: Rulebook, bias: Tensor | None, groups: int) -> Tensor:
    _require_operands(rulebook, features=features, weights=weights, **({} if bias is None else {"bias": bias}))
    return convolution.grouped(weights, features.shape, None if bias is None else bias.shape, rulebook, groups)


def _require_operands(rulebook: Rulebook, **tensors: Any) -> None:
    _require_floats(**tensors)
    require_rulebook(rulebook, **tensors)


def _require_floats(**tensors: Any) -> None:
    for name, x in tensors.items():
        if not isinstance(x, Tensor) or x.dtype not in _DTYPES:
            found = f"has dtype {x.dtype}" if isinstance(x, Tensor) else f"is a {type(x).__name__}"
            raise TypeError(f"{name} {found}; pass a tensor of float32, float64, bfloat16 or float16")


def _taken_apart(rulebook: Rulebook) -> tuple:
    return *map(torch.as_tensor, (*rulebook.forward, *rulebook.backward)), rulebook.inputs, rulebook.outputs


def _operator(
    name: str, schema: str, kernel: Callable[..., Any], empty: Callable[..., Tensor], gradients: Callable[..., tuple]
) -> Callable[..., Tensor]:
    """The three functions and the result all take a rulebook and then the operands in `schema`.

    `empty` checks their shapes, and makes a tensor like the result. `gradients` takes the result's gradient and which
    operands want theirs before the rest.
    """
    names = [argument.split()[1] for argument in schema.split(",")]

    def run(rulebook: Rulebook, *operands: Any) -> Tensor:
        plain = [floats(x, name) if isinstance(x, Tensor) else x for x, name in zip(operands, names)]
        with running(plain[0], True):
            return result(kernel(kernels(plain[0]), rulebook, *plain), True)

    def save(ctx: Any, operands: tuple) -> None:
        ctx.constants = [x for x in operands if not (x is None or isinstance(x, Tensor))]
        ctx.save_for_backward(*operands[: len(operands) - len(ctx.constants)])

    class Sparse(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, rulebook: Rulebook, *operands: Any) -> Tensor:
            ctx.rulebook = rulebook
            save(ctx, operands)
            return run(rulebook, *operands)

        @staticmethod
        def backward(ctx: Any, gradient: Tensor) -> tuple:
            operands = *ctx.saved_tensors, *ctx.constants
            return None, *gradients(gradient, ctx.needs_input_grad[1:], ctx.rulebook, *operands)

    def checked(*arguments: Any) -> Tensor:
        rulebook, operands = (
            put_together(*(x.contiguous().numpy() for x in arguments[:4]), *arguments[4:6]),
            arguments[6:],
        )
        require_sound(rulebook)
        _require_operands(rulebook, **{name: x for name, x in zip(names, operands) if isinstance(x, Tensor)})
        empty(rulebook, *operands)
        return run(rulebook, *operands)

    def save_traced(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.sizes = inputs[4:6]
        save(ctx, (*inputs[:4], *inputs[6:]))

    def backward_traced(ctx: Any, gradient: Tensor) -> tuple:
        saved = ctx.saved_tensors
        rulebook = put_together(*saved[:4], *ctx.sizes)
        return *[None] * 6, *gradients(gradient, ctx.needs_input_grad[6:], rulebook, *saved[4:], *ctx.constants)

    registered = torch.library.custom_op(
        f"oddmul::{name}", checked, mutates_args=(), device_types="cpu", schema=f"({_RULEBOOK}, {schema}) -> Tensor"
    )
    registered.register_fake(lambda *arguments: empty(put_together(*arguments[:6]), *arguments[6:]))
    registered.register_autograd(backward_traced, setup_context=save_traced)

    recorded, unrecorded = untraced(Sparse.apply), untraced(run)

    def call(rulebook: Rulebook, *operands: Any) -> Tensor:
        traced, learners = is_traced(), sum([wants_gradients(x) for x in operands])  # which refuses any tangent
        if rulebook.device is None and (traced or isinstance(rulebook.forward.rows, Tensor)):
            return registered(*_taken_apart(rulebook), *operands)
        return (recorded if traced or learners else unrecorded)(rulebook, *operands)

    return call


def _sums(x: Tensor, *shape: int) -> Tensor:
    return x.new_empty(shape, dtype=torch.promote_types(x.dtype, torch.float32))


def _empty_conv(rulebook: Rulebook, features: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    if weights.ndim != 4 or weights.shape[0] != math.prod(rulebook.kernel_size):
        raise ValueError(f"weights has shape {tuple(weights.shape)}; pass (offsets, groups, inputs, outputs)")
    _, groups, inputs, outputs = weights.shape
    require_rows(features.shape, "features", rulebook.inputs, groups * inputs)
    convolution.require_bias(None if bias is None else bias.shape, groups * outputs)
    return features.new_empty(rulebook.outputs, groups * outputs)


def _empty_weights(rulebook: Rulebook, features: Tensor, gradient: Tensor, parts: int) -> Tensor:
    require_rows(features.shape, "features", rulebook.inputs)
    require_rows(gradient.shape, "gradient", rulebook.outputs)
    if features.shape[1] % to_integer(parts, "parts", 1) or gradient.shape[1] % parts:
        raise ValueError(f"parts is {parts}; pass a number that divides the channels of features and gradient")
    return _sums(features, *rulebook.kernel_size, parts, features.shape[1] // parts, gradient.shape[1] // parts)


def _empty_bias(rulebook: Rulebook, gradient: Tensor) -> Tensor:
    require_rows(gradient.shape, "gradient", rulebook.outputs)
    return _sums(gradient, gradient.shape[1])


def _empty_pool(rulebook: Rulebook, features: Tensor, how: str) -> Tensor:
    pooling.require_pooling(features.shape, rulebook, how)
    return features.new_empty(rulebook.outputs, features.shape[1])


def _empty_features(rulebook: Rulebook, features: Tensor, gradient: Tensor, how: str) -> Tensor:
    pooling.require_pooling(features.shape, rulebook, how)
    require_rows(gradient.shape, "gradient", rulebook.outputs, features.shape[1])
    return features.new_empty(features.shape)


def _conv_gradients(gradient: Tensor, wanted: tuple, rulebook: Rulebook, x: Tensor, weights: Tensor, _: Any) -> tuple:
    gradient = gradient.contiguous()
    return (
        _conv(rulebook.inverse(), gradient, weights.transpose(2, 3), None) if wanted[0] else None,
        _weight_gradient(rulebook, x, gradient, weights.shape[1]) if wanted[1] else None,
        _bias_gradient(rulebook, gradient) if wanted[2] else None,
    )


def _second_gradients(weights: Tensor, wanted: tuple, rulebook: Rulebook, x: Tensor, gradient: Tensor, _: int) -> tuple:
    return (
        _conv(rulebook.inverse(), gradient, weights.transpose(2, 3), None) if wanted[0] else None,
        _conv(rulebook, x, weights, None) if wanted[1] else None,
        None,
    )


def _only_once(*_: Any) -> tuple:
    raise NotImplementedError("sparse pooling can be differentiated only once")


_conv = _operator(
    "sparse_conv",
    "Tensor features, Tensor weights, Tensor? bias",
    lambda kernels, rulebook, x, w, b: kernels.multiply(x, w, b, rulebook.forward, rulebook.outputs),
    _empty_conv,
    _conv_gradients,
)
_weight_gradient = _operator(
    "sparse_weight_gradient",
    "Tensor features, Tensor gradient, int parts",
    lambda kernels, rulebook, x, g, parts: kernels.correlate(x, g, rulebook.forward, parts),
    _empty_weights,
    _second_gradients,
)
_bias_gradient = _operator(  # on a CPU, torch's own sum would depend on the thread count
    "sparse_bias_gradient",
    "Tensor gradient",
    lambda kernels, _, g: kernels.column_sums(g),
    _empty_bias,
    lambda bias, wanted, rulebook, g: (bias.expand(g.shape),),
)
_pool_gradient = _operator(
    "sparse_pool_gradient",
    "Tensor features, Tensor gradient, str how",
    lambda kernels, rulebook, x, g, how: kernels.unfold(how, x, g, rulebook.forward, rulebook.backward),
    _empty_features,
    _only_once,
)
_pool = _operator(
    "sparse_pool",
    "Tensor features, str how",
    lambda kernels, rulebook, x, how: kernels.fold(how, x, rulebook.forward, rulebook.outputs),
    _empty_pool,
    lambda g, wanted, rulebook, x, how: (_pool_gradient(rulebook, x, g, how), None),
)
