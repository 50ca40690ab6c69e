"""Products that count bits: ±1, Hamming distance and Tanimoto similarity.

Each takes `dtype=` for the result, refused if it cannot hold every possible value; `out=`, an array or tensor of any
strides to write into; and `progress=True`, for a progress bar.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from oddmul import arrays, cpu
from oddmul.bits import BitMatrix
from oddmul.bits.matrix import as_bits, gpu_of
from oddmul.cpu import counts
from oddmul.packed import Packed

_USUAL = {"signs": np.dtype(np.int32), "hamming": np.dtype(np.int32), "tanimoto": np.dtype(np.float64)}


@arrays.untraced
def matmul(a: Any, b: Any, *, dtype: Any = None, out: Any = None, progress: bool = False) -> Any:
    """`a @ b` over ±1, as int32.

    Each operand is a `BitMatrix`, where bit 1 is +1 and bit 0 is -1, or an array or tensor of ±1. Vectors act as
    in `np.matmul`.
    """
    a, b = as_bits(a, "a", "units"), as_bits(b, "b", "units")
    shape = arrays.product_shape(a.shape, b.shape)
    return _count("signs", a, b, b._packed.T if b._ndim == 2 else b._packed, shape, dtype, out, progress)


@arrays.untraced
def hamming(x: Any, y: Any, *, dtype: Any = None, out: Any = None, progress: bool = False) -> Any:
    """The number of bits in which each row of `x` differs from each row of `y`, as int32.

    Each operand is a `BitMatrix`, or an array, tensor or sparse array of 0 and 1. A vector is one row, and its
    axis is dropped from the result.
    """
    return _compare("hamming", x, y, dtype, out, progress)


@arrays.untraced
def tanimoto(x: Any, y: Any, *, dtype: Any = None, out: Any = None, progress: bool = False) -> Any:
    """For each row of `x` and each of `y`, the bits set in both over the bits set in either, as float64.

    Two empty rows give 0. The operands are as for `hamming`.
    """
    return _compare("tanimoto", x, y, dtype, out, progress)


def as_rows(**operands: Any) -> list[BitMatrix]:
    """The operands as bits, if their rows have one length."""
    matrices = [as_bits(x, name) for name, x in operands.items()]
    if not matrices[0]._ndim or matrices[0].shape[-1:] != matrices[-1].shape[-1:]:
        shapes = " and ".join(f"{name} has shape {x.shape}" for name, x in zip(operands, matrices))
        raise ValueError(f"{shapes}; pass rows of bits, all of one length")
    return matrices


def _compare(metric: str, x: Any, y: Any, dtype: Any, out: Any, progress: bool) -> Any:
    x, y = as_rows(x=x, y=y)
    return _count(metric, x, y, y._packed, x.shape[:-1] + y.shape[:-1], dtype, out, progress)


def result_for(
    metric: str, shape: tuple, dtype: Any, out: Any, bits: int, tensor: bool, *inputs: Any
) -> tuple[Any, Callable[[], Any]]:
    """Where a kernel may write, beside `inputs`, and a function that then gives what the user is to get."""
    if isinstance(inputs[0], np.ndarray):
        array = None if out is None else arrays.numeric_out(out, shape)
        dtype = _result_dtype(metric, dtype, None if array is None else array.dtype, bits)
        result = arrays.result_buffer(array, shape, dtype, *inputs)
        return result, partial(arrays.deliver, result, out, array, tensor)
    from oddmul.gpu import tensors

    dtype = _result_dtype(metric, dtype, None if out is None else tensors.checked_out(out, shape), bits)
    buffer = tensors.result_buffer(out, shape, dtype, *inputs)
    return buffer, partial(tensors.deliver, buffer, out)


def _result_dtype(metric: str, dtype: Any, of_out: np.dtype | None, bits: int) -> np.dtype:
    dtype = arrays.to_dtype(dtype) if dtype is not None else _USUAL[metric] if of_out is None else of_out
    if of_out is not None and of_out != dtype:
        raise TypeError(f"out has dtype {of_out}, but dtype is {dtype}; leave dtype out, or make them agree")
    _check_dtype(metric, dtype, bits)
    return dtype


@lru_cache(maxsize=256)
def _check_dtype(metric: str, dtype: np.dtype, bits: int) -> None:
    is_float = dtype.kind == "f" and dtype.itemsize in (4, 8)
    if not is_float and (metric == "tanimoto" or dtype.kind not in "iu"):
        kinds = "float32 or float64" if metric == "tanimoto" else "an integer type, float32 or float64"
        raise TypeError(f"the result's dtype is {dtype}; it must be {kinds}")
    low, high = -bits if metric == "signs" else 0, 1 if metric == "tanimoto" else bits
    largest = 2 ** (np.finfo(dtype).nmant + 1) if is_float else np.iinfo(dtype).max
    if high > largest or (low < 0 and dtype.kind == "u"):
        raise ValueError(
            f"the result's dtype is {dtype}, which cannot hold every value from {low} to {high}; "
            f"pass dtype=np.{'int32' if high < 2**31 else 'int64'}"
        )


def _count(
    metric: str, x: BitMatrix, y: BitMatrix, rows: Packed, shape: tuple, dtype: Any, out: Any, progress: bool
) -> Any:
    """`rows` is the second operand, as one row for each column of the result."""
    (m, k), n = x._packed.shape, rows.shape[0]
    tensor = x._tensor or y._tensor
    device = gpu_of(**dict(zip("ab" if metric == "signs" else "xy", (x, y))), out=out) if tensor else None
    result, deliver = result_for(metric, shape, dtype, out, k, tensor, x._packed.words, rows.words)
    if device:
        from oddmul.gpu.counts import count

        count(metric, x._packed, rows, result.view(m, n))
    else:
        with cpu.running(progress, m * n * k, tensor):
            counts.count(metric, x._packed, rows, result.reshape(m, n))
    return deliver()
