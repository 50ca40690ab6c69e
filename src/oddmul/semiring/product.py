"""The product over a semiring."""

import sys
from typing import Any

import numpy as np

from oddmul import arrays, cpu
from oddmul.cpu import semiring as kernels
from oddmul.semiring.definition import Semiring


def _operand(x: Any, name: str) -> np.ndarray:
    if arrays.is_tensor(x) and x.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ValueError(f"{name} requires gradients, which this product does not give; pass {name}.detach()")
    return arrays.to_numpy(x, name)


@arrays.untraced
def matmul(
    a: Any, b: Any, over: Semiring, *, return_witness: bool = False, out: Any = None, progress: bool = False
) -> Any:
    """The sum over k of `over.multiply(a[..., i, k], b[..., k, j])`, by `over.add`.

    Args:
        a, b: Arrays or tensors whose common type is float32, float64, int32 or int64. Vectors and batches act as
            in `np.matmul`.
        over: One of the semirings in this module, or your own.
        return_witness: Also return, as int64, the lowest k that gives each result, or -1 where the result is
            `over.zero`. `over.add` must be `np.minimum` or `np.maximum`.
        out: An array or tensor of any strides for the values.
        progress: Show a progress bar.
    """
    if not isinstance(over, Semiring):
        raise TypeError(f"over is {over!r}; pass a Semiring, such as om.semiring.MIN_PLUS")
    tensor = arrays.is_tensor(a) or arrays.is_tensor(b)
    a, b = _operand(a, "a"), _operand(b, "b")
    shape = arrays.product_shape(a.shape, b.shape)
    algebra, slots = over._for_dtypes(a.dtype, b.dtype)
    if return_witness and not algebra.selection:
        raise ValueError("return_witness needs a sum that picks one term; over.add must be np.minimum or np.maximum")
    array = None if out is None else arrays.numeric_out(out, shape)
    if array is not None and array.dtype.newbyteorder("=") != algebra.result:
        raise TypeError(f"out has dtype {array.dtype}; the result needs {algebra.result}")
    values = arrays.result_buffer(array, shape, algebra.result, a, b)
    results = [values, np.empty(shape, np.int64)] if return_witness else [values]
    if values.size and a.shape[-1]:
        with cpu.running(progress, values.size * a.shape[-1], tensor):
            kernels.multiply(algebra, slots, *_as_batches(a, b, results))
    else:
        for result, empty in zip(results, (over._zero_in(algebra.result), -1)):
            result[...] = empty
    values = arrays.deliver(values, out, array, tensor)
    return (values, arrays.outward(results[1], tensor)) if return_witness else values


def _as_batches(a: np.ndarray, b: np.ndarray, results: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, list]:
    """Views in which vectors have become matrices, and all have the same batch dimensions."""
    if b.ndim == 1:
        b, results = b[:, None], [result[..., None] for result in results]
    if a.ndim == 1:
        a, results = a[None], [result[..., None, :] for result in results]
    batch = results[0].shape[:-2]
    if batch:
        a, b = (np.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    return a, b, results
