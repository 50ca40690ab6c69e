"""Choose the kernel for a convolution or a gradient, and give it operands in the form that it reads."""

from torch import Tensor

from oddmul.gpu.sparse import channels, products
from oddmul.gpu.sparse.operands import converted, sum_dtype
from oddmul.gpu.sparse.pairs import Pairs


def multiply(features: Tensor, weights: Tensor, bias: Tensor | None, pairs: Pairs, rows: int) -> Tensor:
    """The convolution. `weights` is (offsets, groups, inputs, outputs)."""
    (groups, inputs, outputs), bias = weights.shape[1:], None if bias is None else bias.contiguous()
    if not (pairs.size and weights.numel()):
        out = features.new_zeros(rows, groups * outputs)
        return out if bias is None else out.copy_(bias)
    if inputs == outputs == 1:
        return channels.fold(
            "weighted", features, pairs, rows, converted(weights[:, :, 0, 0], sum_dtype(features)), bias
        )
    if 1 not in weights.stride()[2:]:  # one of a matrix's two axes must be dense, for its loads to be wide
        weights = weights.contiguous()
    return products.convolve(features.contiguous(), weights.to(features.dtype), bias, pairs)


def correlate(features: Tensor, gradient: Tensor, pairs: Pairs, groups: int) -> Tensor:
    """The gradient of the weights."""
    shape = pairs.table.offsets, groups, features.shape[1] // groups, gradient.shape[1] // groups
    if not pairs.size or 0 in shape:
        return features.new_zeros(shape, dtype=sum_dtype(features))
    features, gradient = features.contiguous(), converted(gradient, features.dtype)
    if shape[2:] == (1, 1):
        return channels.depthwise_gradient(features, gradient, pairs).view(shape)
    return products.weight_gradient(features, gradient, pairs, groups)


def column_sums(gradient: Tensor) -> Tensor:
    """The gradient of the bias. On a GPU, torch adds in a fixed order."""
    return gradient.sum(0, dtype=sum_dtype(gradient))


def unfold(how: str, features: Tensor, gradient: Tensor, forward: Pairs, backward: Pairs) -> Tensor:
    """The gradient of a pooling."""
    features, gradient, table = features.contiguous(), converted(gradient, features.dtype), forward.table
    if how == "max":
        pooled = channels.fold("max", features, forward, table.rows)
        return channels.fold("winners", gradient, backward, len(features), features, pooled)
    if how == "mean":
        counts = table.starts.diff().view(table.offsets, table.rows).sum(0)
        return channels.fold("shares", gradient, backward, len(features), counts)
    return channels.fold("sum", gradient, backward, len(features))
