"""The product over a semiring."""

import math
from functools import partial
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
        progress: Show a progress bar, on the CPU.
    """
    require_semiring(over)
    tensor = arrays.is_tensor(a) or arrays.is_tensor(b)
    on_gpu = (tensor or out is not None) and arrays.gpu_of(a=a, b=b, out=out) is not None
    x, y = arrays.to_memory(a, "a"), arrays.to_memory(b, "b")
    shape = arrays.product_shape(tuple(x.shape), tuple(y.shape))
    algebra, slots = over._for_dtypes(arrays.dtype_of(x, "a"), arrays.dtype_of(y, "b"))
    if return_witness and not algebra.selection:
        raise ValueError("return_witness needs a sum that picks one term; over.add must be np.minimum or np.maximum")
    if tensor and (arrays.wants_gradients(a) or arrays.wants_gradients(b)):
        from oddmul.semiring import gradients

        if out is not None:
            raise ValueError("out cannot be used when an operand requires gradients; leave it out")
        a, b = (z if arrays.is_tensor(z) else arrays.to_tensor(np.array(z, algebra.operand, order="C")) for z in (a, b))
        results = gradients.matmul(a, b, algebra, slots, partial(_of_tensors, algebra, progress), return_witness)
    elif on_gpu:
        results = _on_gpu(algebra, slots, x, y, shape, return_witness, out)
    else:
        results = _on_cpu(algebra, slots, x, y, shape, return_witness, out, tensor, progress)
    return tuple(results) if return_witness else results[0]


def _of_tensors(algebra: Algebra, progress: bool, a: Any, b: Any, slots: np.ndarray, witness: bool) -> list:
    shape = arrays.product_shape(tuple(a.shape), tuple(b.shape))
    x, y = arrays.to_memory(a, "a"), arrays.to_memory(b, "b")
    if arrays.on_gpu(x):
        return _on_gpu(algebra, slots, x, y, shape, witness, None)
    return _on_cpu(algebra, slots, x, y, shape, witness, None, True, progress)


def _on_cpu(
    algebra: Algebra,
    slots: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    shape: tuple[int, ...],
    witness: bool,
    out: Any,
    tensor: bool,
    progress: bool,
) -> list:
    array = None if out is None else arrays.numeric_out(out, shape)
    if array is not None:
        _require_result_dtype(array.dtype, algebra)
    values = arrays.result_buffer(array, shape, algebra.result, a, b)
    witnesses = [spill.empty(shape, np.int64, values)] if witness else []
    with cpu.running(progress, values.size * a.shape[-1], tensor):
        _compute(kernels.multiply, algebra, slots, a, b, [values, *witnesses])
    return [arrays.deliver(values, out, array, tensor), *(arrays.outward(x, tensor) for x in witnesses)]


def _on_gpu(
    algebra: Algebra, slots: np.ndarray, a: Any, b: Any, shape: tuple[int, ...], witness: bool, out: Any
) -> list:
    from oddmul.gpu import tensors
    from oddmul.gpu.semiring.product import multiply

    if out is not None:
        _require_result_dtype(tensors.checked_out(out, shape), algebra)
    values = tensors.result_buffer(
        out if out is not None and out.is_contiguous() else None, shape, algebra.result, a, b
    )
    witnesses = [tensors.result_buffer(None, shape, np.dtype(np.int64), a)] if witness else []
    _compute(multiply, algebra, slots, a, b, [values, *witnesses])
    return [tensors.deliver(values, out), *witnesses]


def _require_result_dtype(dtype: np.dtype, algebra: Algebra) -> None:
    if dtype.newbyteorder("=") != algebra.result:
        raise TypeError(f"out has dtype {dtype}; the result needs {algebra.result}")


def _compute(multiply: Any, algebra: Algebra, slots: np.ndarray, a: Any, b: Any, results: list) -> None:
    if math.prod(results[0].shape) and a.shape[-1]:
        multiply(algebra, slots, *_as_batches(a, b, results))
    else:
        for result, empty in zip(results, (slots.view(algebra.result)[0].item(), -1)):
            result[...] = empty


def _as_batches(a: Any, b: Any, results: list) -> tuple[Any, Any, list]:
    """Views in which vectors have become matrices, and all have the same batch dimensions."""
    if b.ndim == 1:
        b, results = b[:, None], [result[..., None] for result in results]
    if a.ndim == 1:
        a, results = a[None], [result[..., None, :] for result in results]
    batch = results[0].shape[:-2]
    if batch:
        a, b = (
            x.expand(*batch, -1, -1) if arrays.is_tensor(x) else np.broadcast_to(x, batch + x.shape[-2:])
            for x in (a, b)
        )
        b, a, *results = _taller(b, a, *results)
        a, b, *results = (x.mT for x in _taller(*(x.mT for x in (a, b, *results))))
    return a, b, results


def _taller(shared: Any, *others: Any) -> tuple:
    """While the last batch axis only repeats `shared`, stack the others' rows along it, if that copies nothing."""

    def stride(x: Any, axis: int) -> int:
        return x.stride(axis) if arrays.is_tensor(x) else x.strides[axis]

    def stacks(x: Any) -> bool:
        return 1 in x.shape[-3:-1] or stride(x, -3) == x.shape[-2] * stride(x, -2)

    while shared.ndim > 2 and (shared.shape[-3] == 1 or not stride(shared, -3)) and all(map(stacks, others)):
        shared, others = shared[..., 0, :, :], tuple(x.reshape(*x.shape[:-3], -1, x.shape[-1]) for x in others)
    return shared, *others
