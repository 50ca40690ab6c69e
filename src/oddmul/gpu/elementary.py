"""NumPy's meaning for the operations that Triton lacks, or defines as C does. Operands have one dtype."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def popcount(x: tl.tensor) -> tl.tensor:
    """Of uint32 or uint64. Compilers turn this form into one instruction."""
    if x.dtype.primitive_bitwidth == 64:
        return popcount(x.to(tl.uint32)) + popcount((x >> 32).to(tl.uint32))
    else:
        x = x - ((x >> 1) & 0x55555555)
        x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
        return (((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24


@triton.jit
def minimum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:  # it has no instruction that keeps NaN, and the compiler's way round takes about 20
        return tl.where((x < y) | (x != x), x, y)
    else:
        return tl.minimum(x, y, tl.PropagateNan.ALL)


@triton.jit
def maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        return tl.where((x > y) | (x != x), x, y)
    else:
        return tl.maximum(x, y, tl.PropagateNan.ALL)


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float32:  # `/` is approximate there
        x, y = tl.broadcast(x, y)
        return tl.div_rn(x, y)
    else:
        return x / y


@triton.jit
def _divmod(x: tl.tensor, y: tl.tensor) -> tuple:
    """Rounded down. For integers, dividing by 0 gives 0."""
    x, y = tl.broadcast(x, y)
    if x.dtype.is_floating():
        rest = x % y if INTERPRETED else libdevice.fmod(x, y)  # on NVIDIA, `%` is inexact for large quotients
        quotient = rint(divide(x - rest, y))
    else:
        awkward = y == 0
        if x.dtype.is_int_signed():
            awkward |= y == -1
        quotient = tl.where(awkward, x * y, x // tl.where(awkward, 1, y))
        rest = tl.where(awkward, 0, x - quotient * y)
    low = (rest != 0) & ((rest < 0) != (y < 0))
    quotient, rest = tl.where(low, quotient - 1, quotient), tl.where(low, rest + y, rest)
    if x.dtype.is_floating():
        quotient = tl.where(y == 0, x / y, quotient)
    return quotient, rest


@triton.jit
def floor_divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return _divmod(x, y)[0]


@triton.jit
def remainder(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return _divmod(x, y)[1]


@triton.jit
def rint(x: tl.tensor) -> tl.tensor:
    whole: tl.constexpr = 2.0**x.dtype.fp_mantissa_width  # adding this leaves no room for a fraction
    size = tl.abs(x)
    return tl.where((size < whole) & (size > 0), ((size + whole) - whole) * tl.where(x < 0, -1, 1), x)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """The rounding error of 1 + x cancels in the quotient."""
    near = 1 + x
    return tl.where((near == 1) | (x == float("inf")), x, tl.log(near) * divide(x, near - 1))


@triton.jit
def logaddexp(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    gap = tl.where(x == y, 0, tl.abs(x - y))  # equal infinities have no difference
    return maximum(x, y) + log1p(tl.exp(-gap))


@triton.jit
def shift(x: tl.tensor, by: tl.tensor, left: tl.constexpr) -> tl.tensor:
    top: tl.constexpr = x.dtype.primitive_bitwidth - 1
    fits = (by >= 0) & (by <= top)
    amount = tl.where(fits, by, top).to(x.dtype)
    if left:
        return tl.where(fits, x << amount, 0)
    elif x.dtype.is_int_signed():
        return x >> amount
    else:
        return tl.where(fits, x >> amount, 0)


@triton.jit
def _end(negative: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The lowest or the highest signed integer."""
    top = tl.full((), 2 ** (dtype.primitive_bitwidth - 1) - 1, dtype)
    return tl.where(negative, ~top, top)


@triton.jit
def saturating_add(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    total = x + y
    return tl.where(((x ^ total) & (y ^ total)) < 0, _end(x < 0, x.dtype), total)


@triton.jit
def saturating_subtract(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    gap = x - y
    return tl.where(((x ^ y) & (x ^ gap)) < 0, _end(x < 0, x.dtype), gap)


@triton.jit
def saturating_multiply(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    x, y = tl.broadcast(x, y)
    product = x * y
    if x.dtype == tl.int32:
        fits = x.to(tl.int64) * y.to(tl.int64) == product.to(tl.int64)
    else:  # a product that has wrapped is at least 2**64 from the true one
        fits = tl.abs(x.to(tl.float64) * y.to(tl.float64) - product.to(tl.float64)) < 2.0**62
    return tl.where(fits, product, _end((x ^ y) < 0, x.dtype))
