"""Sparse convolution and pooling as torch operators, with gradients.

The operators take a rulebook as four tensors: the rows and groups of its forward pairs, then of its backward ones.
"""

from typing import Any

import torch
from torch import Tensor

from oddmul import cpu
from oddmul.arrays import require_cpu, to_numpy
from oddmul.sparse import Rulebook, convolution, pooling
from oddmul.sparse.checks import require_rows, result
from oddmul.sparse.pairs import Pairs

__all__ = ["conv", "pool"]

_DTYPES = torch.float32, torch.float64, torch.bfloat16, torch.float16


def conv(
    features: Tensor, weights: Tensor, rulebook: Rulebook, bias: Tensor | None = None, *, groups: int = 1
) -> Tensor:
    """`oddmul.sparse.conv`, with gradients. Under autocast, the features take its dtype and the weights keep theirs."""
    _require_floats(features=features, weights=weights, **({} if bias is None else {"bias": bias}))
    weights = convolution.grouped(weights, features.shape, None if bias is None else bias.shape, rulebook, groups)
    if torch.is_autocast_enabled(features.device.type) and features.dtype != torch.float64:
        features = features.to(torch.get_autocast_dtype(features.device.type))
    return _conv(features, weights, bias, *_tensors(rulebook), rulebook.outputs)


def pool(features: Tensor, rulebook: Rulebook, how: str = "max") -> Tensor:
    """`oddmul.sparse.pool`, with a gradient."""
    _require_floats(features=features)
    pooling.require_pooling(rulebook, how)
    require_rows(features.shape, "features", rulebook.inputs)
    return _pool(features, *_tensors(rulebook), rulebook.outputs, how)


def _require_floats(**tensors: Any) -> None:
    for name, x in tensors.items():
        if not isinstance(x, Tensor) or x.dtype not in _DTYPES:
            found = f"has dtype {x.dtype}" if isinstance(x, Tensor) else f"is a {type(x).__name__}"
            raise TypeError(f"{name} {found}; pass a tensor of float32, float64, bfloat16 or float16")
        require_cpu(x.device, name)


def _tensors(rulebook: Rulebook) -> list[Tensor]:
    return [torch.from_numpy(array) for array in (*rulebook.forward, *rulebook.backward)]


def _pairs(rows: Tensor, groups: Tensor) -> Pairs:
    return Pairs(rows.contiguous().numpy(), groups.contiguous().numpy())


def _sums(x: Tensor, *shape: int) -> Tensor:
    return x.new_empty(shape, dtype=torch.promote_types(x.dtype, torch.float32))


@torch.library.custom_op("oddmul::sparse_conv", mutates_args=(), device_types="cpu")
def _conv(
    features: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    rows: Tensor,
    groups: Tensor,
    back_rows: Tensor,
    back_groups: Tensor,
    outputs: int,
) -> Tensor:
    x = to_numpy(features, "features")
    w = to_numpy(weights, "weights")
    b = None if bias is None else to_numpy(bias, "bias")
    with cpu.running(tensors=True):
        return result(convolution.multiply(x, w, b, _pairs(rows, groups), outputs), True)


@torch.library.custom_op("oddmul::sparse_weight_gradient", mutates_args=(), device_types="cpu")
def _weight_gradient(
    features: Tensor, gradient: Tensor, rows: Tensor, groups: Tensor, back_rows: Tensor, back_groups: Tensor, parts: int
) -> Tensor:
    x, g = to_numpy(features, "features"), to_numpy(gradient, "gradient")
    with cpu.running(tensors=True):
        return result(convolution.correlate(x, g, _pairs(rows, groups), parts), True)


@torch.library.custom_op("oddmul::sparse_bias_gradient", mutates_args=(), device_types="cpu")
def _bias_gradient(gradient: Tensor) -> Tensor:
    """Torch's own sum would depend on the thread count."""
    with cpu.running(tensors=True):
        return result(convolution.column_sums(to_numpy(gradient, "gradient")), True)


@torch.library.custom_op("oddmul::sparse_pool", mutates_args=(), device_types="cpu")
def _pool(
    features: Tensor, rows: Tensor, groups: Tensor, back_rows: Tensor, back_groups: Tensor, outputs: int, how: str
) -> Tensor:
    with cpu.running(tensors=True):
        return result(pooling.fold(how, to_numpy(features, "features"), _pairs(rows, groups), outputs), True)


@torch.library.custom_op("oddmul::sparse_pool_gradient", mutates_args=(), device_types="cpu")
def _pool_gradient(
    features: Tensor, pooled: Tensor, gradient: Tensor, rows: Tensor, groups: Tensor, how: str
) -> Tensor:
    arrays = to_numpy(features, "features"), to_numpy(pooled, "pooled"), to_numpy(gradient, "gradient")
    with cpu.running(tensors=True):
        return result(pooling.unfold(how, *arrays, _pairs(rows, groups)), True)


_conv.register_fake(lambda x, w, *rest: x.new_empty(rest[-1], w.shape[1] * w.shape[3]))
_weight_gradient.register_fake(
    lambda x, g, _, groups, *rest: _sums(x, groups.shape[0], rest[-1], x.shape[1] // rest[-1], g.shape[1] // rest[-1])
)
_bias_gradient.register_fake(lambda g: _sums(g, g.shape[1]))
_pool.register_fake(lambda x, *rest: x.new_empty(rest[-2], x.shape[1]))
_pool_gradient.register_fake(lambda x, *rest: x.new_empty(x.shape))


def _save_tensors(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:-1])


def _input_gradient(gradient: Tensor, weights: Tensor, rules: list[Tensor], inputs: int) -> Tensor:
    """The same product, from targets to sources."""
    return _conv(gradient, weights.transpose(2, 3), None, *rules[2:], *rules[:2], inputs)


def _conv_backward(ctx: Any, gradient: Tensor) -> tuple:
    (features, weights, _, *rules), wanted = ctx.saved_tensors, ctx.needs_input_grad
    gradient = gradient.contiguous()
    return (
        _input_gradient(gradient, weights, rules, features.shape[0]) if wanted[0] else None,
        _weight_gradient(features, gradient, *rules, weights.shape[1]) if wanted[1] else None,
        _bias_gradient(gradient) if wanted[2] else None,
        *[None] * 5,
    )


def _weight_gradient_backward(ctx: Any, weights: Tensor) -> tuple:
    (features, gradient, *rules), wanted = ctx.saved_tensors, ctx.needs_input_grad
    return (
        _input_gradient(gradient, weights, rules, features.shape[0]) if wanted[0] else None,
        _conv(features, weights, None, *rules, gradient.shape[0]) if wanted[1] else None,
        *[None] * 5,
    )


def _save_shape(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.shape = inputs[0].shape


def _save_pooling(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.how = inputs[-1]
    # Only a maximum reads the result again, so the others' may be changed in place.
    ctx.save_for_backward(inputs[0], output if ctx.how == "max" else inputs[0], *inputs[3:5])


def _pool_backward(ctx: Any, gradient: Tensor) -> tuple:
    features, pooled, *rules = ctx.saved_tensors
    return _pool_gradient(features, pooled, gradient, *rules, ctx.how), *[None] * 6


_conv.register_autograd(_conv_backward, setup_context=_save_tensors)
_weight_gradient.register_autograd(_weight_gradient_backward, setup_context=_save_tensors)
_bias_gradient.register_autograd(lambda ctx, gradient: gradient.expand(ctx.shape), setup_context=_save_shape)
_pool.register_autograd(_pool_backward, setup_context=_save_pooling)
