"""Turn what users pass into checked operands and numbers, and results into the kind that they passed.

An operand is a NumPy array, or else a tensor on a GPU. Which it is chooses the back end.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from oddmul import cpu
from oddmul.arrays import dtype_of, is_tensor, to_integer, to_memory, to_tensor
from oddmul.cpu import sparse as cpu_kernels

REACH = 2**59  # no coordinate goes further from 0, so that differences and comparisons fit in 64 bits


def kernels(operand: Any) -> Any:
    """`cpu.sparse` or `gpu.sparse`."""
    if isinstance(operand, np.ndarray):
        return cpu_kernels
    from oddmul.gpu import sparse as gpu_kernels

    return gpu_kernels


def running(operand: Any, tensors: bool, progress: bool = False, work: int = 0) -> AbstractContextManager[object]:
    """A GPU's work is only queued, so it has no progress to show."""
    return cpu.running(progress, work, tensors) if isinstance(operand, np.ndarray) else nullcontext()


def per_axis(value: Any, name: str, axes: int, lowest: int) -> tuple[int, ...]:
    """One whole number for each axis, from one for all or a sequence."""
    given = _unwrapped(value)
    if isinstance(given, list | tuple) and len(given) != axes:
        raise ValueError(f"{name} is {value!r}; pass one number, or one for each of the {axes} axes")
    numbers = given if isinstance(given, list | tuple) else [given] * axes
    numbers = tuple(to_integer(_unwrapped(number), name, lowest) for number in numbers)
    if max(numbers, default=0) > REACH:
        raise ValueError(f"{name} is {value!r}; pass at most 2**59")
    return numbers


def _unwrapped(value: Any) -> Any:
    """Models work sizes out with NumPy and torch."""
    return value.tolist() if hasattr(value, "tolist") else value


def integers(x: Any, name: str) -> Any:
    """A contiguous operand of int32 or int64."""
    operand = to_memory(x, name)
    dtype = dtype_of(operand, name)
    if dtype.kind not in "iu" and 0 not in operand.shape:
        raise TypeError(f"{name} has dtype {getattr(x, 'dtype', dtype)}; pass integers")
    signed = kernels(operand).converted(operand, np.dtype("int32" if np.can_cast(dtype, np.int32) else "int64"))
    if dtype.kind == "u" and dtype.itemsize == 8 and (signed < 0).any():
        raise ValueError(f"{name} holds a number of 2**63 or more; pass numbers no further than 2**59 from 0")
    return signed


def floats(x: Any, name: str) -> Any:
    """An operand of native floats, with any strides. Integers and booleans become float64."""
    array = to_memory(x, name)
    if not isinstance(array, np.ndarray):
        return array if array.is_floating_point() else array.double()
    if array.dtype.kind in "biu":
        return array.astype(np.float64)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def require_rows(shape: tuple[int, ...], name: str, rows: int, channels: int | None = None) -> None:
    if len(shape) != 2 or shape[0] != rows or (channels is not None and shape[1] != channels):
        wanted = f"({rows}, {'channels' if channels is None else channels})"
        raise ValueError(f"{name} has shape {tuple(shape)}; pass one row for each site, as {wanted}")


def any_tensor(*values: Any) -> bool:
    return any(map(is_tensor, values))


def result(operand: Any, tensor: bool) -> Any:
    return to_tensor(operand) if tensor else operand
