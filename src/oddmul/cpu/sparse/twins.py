"""bfloat16 values multiplied two to a lane, which doubles the speed of a product where the processor can do it.

The instruction takes subnormal operands and sums for zero, so it serves only operands that can give none.
"""

import numpy as np

from oddmul.arrays import BFLOAT16
from oddmul.cpu import target as targets
from oddmul.cpu import threads
from oddmul.cpu.compile import kernel
from oddmul.cpu.elementary import multiply_add
from oddmul.cpu.staging import INDEX, Value, Variable, call, chunks, constant, greatest, index, target
from oddmul.cpu.vector import fold_lanes, load_first
from oddmul.cpu.views import Arguments

TWINS = np.dtype("uint32")  # two values that follow each other in a sum, the first in the low half
_READ_RATE = 15e9  # values a second on one thread, roughly
_BIAS, _FRACTION_BITS = 127, 7


def multiply_add_twins(x: Value, y: Value, z: Value) -> Value:
    """Add both products to `z`, the second first."""
    if instruction := target().twins_instruction:
        return call(instruction, z, x.splat(len(z)), y)
    z = multiply_add((x & 0xFFFF0000).view("float32"), (y & 0xFFFF0000).view("float32"), z)
    return multiply_add((x << 16).view("float32"), (y << 16).view("float32"), z)


def _survey() -> None:
    """Negated as unsigned numbers, the smallest magnitude is the largest, and 0 stays out of the way."""
    arguments, bits, lanes = Arguments(), np.dtype("uint16"), target().lanes(2)
    data, result = arguments.pointer(bits), arguments.pointer(INDEX)
    most = Variable(constant(0, bits, lanes))
    for i, count in chunks(*arguments.span(*arguments.integers(2)), lanes):
        values = (data + i).load(lanes) if count is None else load_first(data + i, lanes, count)
        most.value = greatest(most.value, -(values & 0x7FFF))
    result.raise_to(index(fold_lanes(greatest, most.value)))


def _lowest_exponent(array: np.ndarray) -> int:
    """Of the values that are not 0. For a subnormal one it is -127."""
    values, result, seconds = array.ravel("K"), np.zeros(1, INDEX), array.size / _READ_RATE
    size, tasks = threads.share(values.size, seconds)
    threads.run(kernel(_survey), [values, result], [size, values.size], tasks, seconds)
    return (0x10000 - result.item() >> _FRACTION_BITS) - _BIAS


def suit(x: np.ndarray, y: np.ndarray, inputs: int) -> bool:
    """Whether to use twins for the products of these arrays, in a layer with so many input channels to a group."""
    if not (targets.current().twins and x.dtype == y.dtype == BFLOAT16 and inputs % 2 == 0):
        return False
    # Every product, and so every sum, is a multiple of the product of the two smallest last places.
    exponents = _lowest_exponent(x), _lowest_exponent(y)
    return min(*exponents, sum(exponents) - 2 * _FRACTION_BITS) > -_BIAS
