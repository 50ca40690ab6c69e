"""The built-in reductions: their names, their options and NumPy's types for their results."""

import math
import numbers
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from oddmul import arrays
from oddmul.monoid import widened
from oddmul.reduce import declarations, layout
from oddmul.reduce.declarations import Declaration, Setting
from oddmul.reduce.reducer import Reducer
from oddmul.reduce.stages import Stages

_ARGUMENTS = """

Args:
    x: An array or tensor of booleans, integers or floats, with any strides.
    axis: The axis to reduce, a tuple of them, or None for all.
    keepdims: Leave the reduced axes in the result, at size 1.
{options}    out: An array or tensor of any strides for the result.
    progress: Show a progress bar.
"""
_OPTIONS = {"dtype": "The type of the result.", "ddof": "The divisor is the number of values less this."}

_LONGEST = (16, 1 << 16), (24, 1 << 24), (32, (1 << 32) - 1)  # the axes that so many bits serve


class Builtin(Reducer):
    arity = 1

    def __init__(
        self,
        name: str,
        summary: str,
        declare: Declaration,
        result: Callable[[np.dtype], np.dtype],
        options: tuple[str, ...] = (),
    ) -> None:
        """`result` gives the type of the result from that of the elements."""
        self.__name__, self._declare, self._result, self._takes = name, declare, result, options
        self.__doc__ = summary + _ARGUMENTS.format(options="".join(f"    {x}: {_OPTIONS[x]}\n" for x in options))

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return f"oddmul.reduce.{self.__name__}"

    @arrays.untraced
    def __call__(
        self,
        x: Any,
        axis: Any = None,
        keepdims: bool = False,
        *,
        dtype: Any = None,
        ddof: float | None = None,
        out: Any = None,
        progress: bool = False,
    ) -> Any:
        call, given = self._prepared((x,), axis, keepdims, self._options(dtype, ddof), out)
        tensor = arrays.is_tensor(x)
        if dtype is not None and not tensor and call.stages.result_dtypes[0] == arrays.BFLOAT16:
            raise TypeError("dtype is bfloat16, which only a tensor can hold; pass a tensor, or np.float32")
        return call(given, out, tensor, progress)

    def _typed(self, dtypes: tuple[np.dtype, ...], length: int | None, *options: Any) -> Stages:
        bits = next((bits for bits, most in _LONGEST if length is not None and length <= most), 64)
        return _stages(self, dtypes[0], bits, *options)

    def _options(self, dtype: Any = None, ddof: Any = None) -> tuple:
        if dtype is None and ddof is None:
            return ()
        for name, value in ("dtype", dtype), ("ddof", ddof):
            if value is not None and name not in self._takes:
                raise TypeError(f"{name} is {value!r}, but {self.__name__} takes none; leave it out")
        if ddof is not None and not (isinstance(ddof, numbers.Real) and math.isfinite(ddof)):
            raise TypeError(f"ddof is {ddof!r}; pass a finite number, such as 1")
        return (float(ddof or 0),) if dtype is None else (float(ddof or 0), layout.real_dtype(dtype))


@lru_cache(maxsize=1024)
def _stages(builtin: Builtin, given: np.dtype, position_bits: int, ddof: float = 0.0, dtype: Any = None) -> Stages:
    result = builtin._result(given.newbyteorder("=")) if dtype is None else dtype
    if builtin._result is _floating and widened(result).kind != "f":
        raise TypeError(f"dtype is {result}; {builtin.__name__} needs a floating-point type")
    skips_nan = builtin.__name__.startswith("nan") and widened(given).kind == "f"
    setting = Setting(widened(given), widened(result), ddof, position_bits, skips_nan)
    picks = _PICKS.get(builtin._declare, 0)
    return replace(
        builtin._declare(setting).stages(given), result_dtypes=(result,), needs_values=picks != 0, picks=picks
    )


def _same(dtype: np.dtype) -> np.dtype:
    return dtype


def _summed(dtype: np.dtype) -> np.dtype:
    return np.dtype({"b": np.int64, "i": np.int64, "u": np.uint64}.get(dtype.kind, dtype))


def _floating(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float64) if dtype.kind in "biu" else dtype


def _index(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.int64)


_TYPED, _SPREAD = ("dtype",), ("dtype", "ddof")
_least, _greatest = (partial(declarations.extreme, sign=sign) for sign in (-1, 1))
_first_least, _first_greatest = (partial(declarations.place, sign=sign) for sign in (-1, 1))
_PICKS: dict[Declaration, int] = {_least: -1, _first_least: -1, _greatest: 1, _first_greatest: 1}
_variance, _deviation = (partial(declarations.variance, finish=finish) for finish in (np.positive, np.sqrt))

sum = Builtin("sum", "The sum.", declarations.total, _summed, _TYPED)
prod = Builtin("prod", "The product.", declarations.product, _summed, _TYPED)
mean = Builtin("mean", "The mean.", declarations.mean, _floating, _TYPED)
sum_of_squares = Builtin("sum_of_squares", "The sum of the squares.", declarations.squares, _summed, _TYPED)
min = Builtin("min", "The smallest value, or NaN if there is one.", _least, _same)
max = Builtin("max", "The largest value, or NaN if there is one.", _greatest, _same)
argmin = Builtin("argmin", "The first position of the smallest value, or of a NaN.", _first_least, _index)
argmax = Builtin("argmax", "The first position of the largest value, or of a NaN.", _first_greatest, _index)
var = Builtin("var", "The variance.", _variance, _floating, _SPREAD)
std = Builtin("std", "The standard deviation.", _deviation, _floating, _SPREAD)
logsumexp = Builtin("logsumexp", "The logarithm of the sum of exponentials.", declarations.logsumexp, _floating, _TYPED)
nansum = Builtin("nansum", "The sum, leaving out NaNs.", declarations.total, _summed, _TYPED)
nanmean = Builtin("nanmean", "The mean, leaving out NaNs.", declarations.mean, _floating, _TYPED)
nanmin = Builtin("nanmin", "The smallest value, leaving out NaNs.", _least, _same)
nanmax = Builtin("nanmax", "The largest value, leaving out NaNs.", _greatest, _same)
nanvar = Builtin("nanvar", "The variance, leaving out NaNs.", _variance, _floating, _SPREAD)
nanstd = Builtin("nanstd", "The standard deviation, leaving out NaNs.", _deviation, _floating, _SPREAD)
