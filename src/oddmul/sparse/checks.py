"""Turn what users pass into plain, checked arrays and numbers, and results into the kind that they passed."""

import operator
import sys
from typing import Any

import numpy as np

from oddmul.arrays import BFLOAT16, is_tensor, to_numpy, to_tensor

REACH = 2**59  # no coordinate goes further from 0, so that differences and comparisons fit in 64 bits


def whole(value: Any, name: str, lowest: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; pass a whole number") from None
    if not lowest <= number <= REACH:
        raise ValueError(f"{name} is {number}; pass a number from {lowest} to 2**59")
    return number


def per_axis(value: Any, name: str, axes: int, lowest: int) -> tuple[int, ...]:
    """One whole number for each axis, from one for all or a sequence."""
    if not isinstance(value, list | tuple) and not getattr(value, "ndim", 0):
        return (whole(value, name, lowest),) * axes
    if len(value) != axes:
        raise ValueError(f"{name} is {value!r}; pass one number, or one for each of the {axes} axes")
    return tuple(whole(number, name, lowest) for number in value)


def integers(x: Any, name: str) -> np.ndarray:
    """A contiguous array of int32 or int64."""
    array = to_numpy(x, name)
    if array.dtype == np.int32 and array.flags.c_contiguous:
        return array
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} has dtype {getattr(x, 'dtype', array.dtype)}; pass integers")
    if array.dtype.kind == "u" and array.itemsize == 8 and array.max(initial=0) > REACH:
        raise ValueError(f"{name} holds {array.max()}; pass numbers no further than 2**59 from 0")
    return np.asarray(array, np.int32 if np.can_cast(array.dtype, np.int32) else np.int64, order="C")


def floats(x: Any, name: str) -> np.ndarray:
    """An array of native floats, with any strides. Integers and booleans become float64."""
    array = to_numpy(x, name)
    if array.dtype.kind in "biu":
        return array.astype(np.float64)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def converted(array: np.ndarray, dtype: Any) -> np.ndarray:
    """A contiguous array of floats as `dtype`."""
    if array.dtype != dtype:
        if array.dtype == BFLOAT16:
            array = (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        if dtype == BFLOAT16:  # which only a tensor brings
            array = to_numpy(sys.modules["torch"].tensor(np.ascontiguousarray(array)).bfloat16(), "array")
    return np.ascontiguousarray(array, dtype)


def matrix(x: Any, name: str, rows: int, channels: int | None = None, dtype: np.dtype | None = None) -> np.ndarray:
    """Contiguous floats with one row for each of a rulebook's."""
    array = floats(x, name)
    require_rows(array.shape, name, rows, channels)
    return converted(array, array.dtype if dtype is None else dtype)


def require_rows(shape: tuple[int, ...], name: str, rows: int, channels: int | None = None) -> None:
    if len(shape) != 2 or shape[0] != rows or (channels is not None and shape[1] != channels):
        wanted = f"({rows}, {'channels' if channels is None else channels})"
        raise ValueError(f"{name} has shape {tuple(shape)}; pass one row for each site, as {wanted}")


def any_tensor(*values: Any) -> bool:
    return any(map(is_tensor, values))


def result(array: np.ndarray, tensor: bool) -> Any:
    if tensor and array.dtype == BFLOAT16:
        return to_tensor(array.view(np.int16)).view(sys.modules["torch"].bfloat16)
    return to_tensor(array) if tensor else array
