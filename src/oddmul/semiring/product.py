"""The product over a semiring."""

from typing import Any

import numpy as np

from oddmul import arrays, cpu, spill
from oddmul.algebra import Algebra
from oddmul.cpu import semiring as kernels
from oddmul.semiring.definition import Semiring, require_semiring


@arrays.untraced
def matmul(
    a: Any, b: Any, over: Semiring, *, return_witness: bool = False, out: Any = None, progress: bool = False
) -> Any:
    """The sum over k of `over.multiply(a[..., i, k], b[..., k, j])`, by `over.add`.

    Args:
        a, b: Arrays or tensors whose common type is float32, float64, int32 or int64. Vectors and batches act as
            in `np.matmul`. Tensors get gradients if `over` is `LOG`, or adds by minimum or maximum.
        over: One of the semirings in this module, or your own.
        return_witness: Also return, as int64, the lowest k that gives each result, or -1 where the result is
            `over.zero`. `over.add` must be `np.minimum` or `np.maximum`.
        out: An array or tensor of any strides for the values.
        progress: Show a progress bar.
    """
    require_semiring(over)
    tensor, x, y = arrays.is_tensor(a) or arrays.is_tensor(b), arrays.to_numpy(a, "a"), arrays.to_numpy(b, "b")
    shape = arrays.product_shape(x.shape, y.shape)
    algebra, slots = over._for_dtypes(x.dtype, y.dtype)
    if return_witness and not algebra.selection:
        raise ValueError("return_witness needs a sum that picks one term; over.add must be np.minimum or np.maximum")
    if tensor and (arrays.wants_gradients(a) or arrays.wants_gradients(b)):
        if out is not None:
            raise ValueError("out cannot be used when an operand requires gradients; leave it out")
        results = _differentiable(a, b, algebra, slots, return_witness, progress)
        return tuple(results) if return_witness else results[0]
    array = None if out is None else arrays.numeric_out(out, shape)
    if array is not None and array.dtype.newbyteorder("=") != algebra.result:
        raise TypeError(f"out has dtype {array.dtype}; the result needs {algebra.result}")
    values = arrays.result_buffer(array, shape, algebra.result, x, y)
    with cpu.running(progress, values.size * x.shape[-1], tensor):
        results = _compute(algebra, slots, x, y, values, return_witness)
    values = arrays.deliver(values, out, array, tensor)
    return (values, arrays.outward(results[1], tensor)) if return_witness else values


def _compute(
    algebra: Algebra, slots: np.ndarray, a: np.ndarray, b: np.ndarray, values: np.ndarray, witness: bool
) -> list:
    results = [values, spill.empty(values.shape, np.int64, values)] if witness else [values]
    if values.size and a.shape[-1]:
        kernels.multiply(algebra, slots, *_as_batches(a, b, results))
    else:
        for result, empty in zip(results, (slots.view(algebra.result)[0], -1)):
            result[...] = empty
    return results


def _differentiable(a: Any, b: Any, algebra: Algebra, slots: np.ndarray, witness: bool, progress: bool) -> list:
    from oddmul.semiring import gradients

    def compute(left: Any, right: Any, constants: np.ndarray, witness: bool) -> list:
        x, y = arrays.to_numpy(left, "a"), arrays.to_numpy(right, "b")
        values = np.empty(arrays.product_shape(x.shape, y.shape), algebra.result)
        with cpu.running(progress, values.size * x.shape[-1], True):
            return list(map(arrays.to_tensor, _compute(algebra, constants, x, y, values, witness)))

    a, b = (x if arrays.is_tensor(x) else arrays.to_tensor(np.array(x, algebra.operand, order="C")) for x in (a, b))
    return gradients.matmul(a, b, algebra, slots, compute, witness)


def _as_batches(a: np.ndarray, b: np.ndarray, results: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, list]:
    """Views in which vectors have become matrices, and all have the same batch dimensions."""
    if b.ndim == 1:
        b, results = b[:, None], [result[..., None] for result in results]
    if a.ndim == 1:
        a, results = a[None], [result[..., None, :] for result in results]
    batch = results[0].shape[:-2]
    if batch:
        a, b = (np.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
        b, a, *results = _taller(b, a, *results)
        a, b, *results = (x.mT for x in _taller(*(x.mT for x in (a, b, *results))))
    return a, b, results


def _taller(shared: np.ndarray, *others: np.ndarray) -> tuple[np.ndarray, ...]:
    """While the last batch axis only repeats `shared`, stack the others' rows along it, if that copies nothing."""

    def stacks(x: np.ndarray) -> bool:
        return 1 in x.shape[-3:-1] or x.strides[-3] == x.shape[-2] * x.strides[-2]

    while shared.ndim > 2 and (shared.shape[-3] == 1 or not shared.strides[-3]) and all(map(stacks, others)):
        shared, others = shared[..., 0, :, :], tuple(x.reshape(*x.shape[:-3], -1, x.shape[-1]) for x in others)
    return shared, *others
