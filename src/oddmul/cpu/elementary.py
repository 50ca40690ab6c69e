"""Vectorised exp and log, within a few units in the last place, and a minimum and maximum that pass NaN on."""

import math
from functools import reduce

import numpy as np

from oddmul.cpu.staging import Operand, Value, greatest, lanewise, least, target, where

_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058e-4  # the first has few bits, so its multiples are exact


def multiply_add(x: Operand, y: Operand, z: Operand) -> Value:
    """Fused where the processor can."""
    return lanewise("llvm.fmuladd", x, y, z)


def magnitude(x: Value) -> Value:
    return lanewise("llvm.fabs", x) if x.dtype.kind == "f" else greatest(x, -x) if x.dtype.kind == "i" else x


def _integer(x: Value) -> np.dtype:
    return np.dtype(f"i{x.dtype.itemsize}")


def _extreme(name: str, quick: Value, x: Value, y: Value) -> Value:
    """`quick` is already right unless `y` is NaN."""
    if x.dtype.kind != "f":
        return quick
    if target().has_nan_minimum:
        return lanewise(name, x, y)
    if target().has_avx512:
        return where(y != y, y, quick)
    return (quick.view(_integer(x)) | -(y != y).astype(_integer(x))).view(x.dtype)  # all ones is a NaN


def minimum(x: Value, y: Value) -> Value:
    return _extreme("llvm.minimum", least(y, x), x, y)


def maximum(x: Value, y: Value) -> Value:
    return _extreme("llvm.maximum", greatest(y, x), x, y)


def quick_minimum(x: Value, y: Value) -> Value:
    """One instruction, for operands that are not NaN."""
    return minimum(x, y) if target().has_nan_minimum else least(x, y)


def quick_maximum(x: Value, y: Value) -> Value:
    return maximum(x, y) if target().has_nan_minimum else greatest(x, y)


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    return reduce(lambda total, c: multiply_add(total, x, c), coefficients[-2::-1], x.filled(coefficients[-1]))


def _reduced_exp(x: Value) -> tuple[Value, Value]:
    """e^x as a number near 1 and a power of two."""
    magic = 1.5 * 2.0 ** np.finfo(x.dtype).nmant  # adding it rounds to a whole number, left in the low bits
    shifted = multiply_add(x, 1 / math.log(2), magic)
    n = shifted - magic
    rest = multiply_add(n, -_LN2_LOW, multiply_add(n, -_LN2_HIGH, x))
    terms = 8 if x.dtype.itemsize == 4 else 14
    power = shifted.view(_integer(x)) - x.filled(magic).view(_integer(x))
    return _polynomial(rest, [1 / math.factorial(i) for i in range(terms)]), power


def _two_to(power: Value, dtype: np.dtype) -> Value:
    return ((power + (np.finfo(dtype).maxexp - 1)) << np.finfo(dtype).nmant).view(dtype)


def exp(x: Value) -> Value:
    bound = 1.1 * np.finfo(x.dtype).maxexp  # beyond overflow and underflow alike
    near_one, power = _reduced_exp(least(bound, greatest(-bound, x)))
    return near_one * _two_to(power >> 1, x.dtype) * _two_to(power - (power >> 1), x.dtype)


def exp_down_to(x: Value, floor: float) -> Value:
    """e^x for x <= 0, or 0 below `floor`, which must keep clear of subnormal results. NaN stays NaN."""
    near_one, power = _reduced_exp(greatest(floor, x))
    return where(x < floor, 0, near_one * _two_to(power, x.dtype))


def log(x: Value) -> Value:
    info, integer = np.finfo(x.dtype), _integer(x)
    tiny = x < float(info.tiny)
    bits = where(tiny, x * 2.0**info.nmant, x).view(integer)
    power = (bits - x.filled(math.sqrt(0.5)).view(integer)) >> info.nmant
    near_one = (bits - (power << info.nmant)).view(x.dtype)
    n = power.astype("int32").astype(x.dtype) - where(tiny, x.filled(info.nmant), 0)
    s = (near_one - 1) / (near_one + 1)  # the logarithm is 2 atanh(s)
    series = _polynomial(s * s, [2 / (2 * i + 1) for i in range(5 if x.dtype.itemsize == 4 else 11)])
    result = multiply_add(n, _LN2_HIGH, multiply_add(n, _LN2_LOW, s * series))
    return where((x > 0) & (x < math.inf), result, where(x == 0, -math.inf, where(x < 0, math.nan, x)))


def log1p(x: Value) -> Value:
    rounded = x + 1  # the quotient undoes this rounding
    return where((rounded == 1) | (x == math.inf), x, log(rounded) * (x / (rounded - 1)))


def logaddexp(x: Value, y: Value) -> Value:
    return where(x == y, x + math.log(2), greatest(x, y) + log1p(exp(-magnitude(x - y))))
