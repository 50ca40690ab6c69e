"""Tuples in kernels: numbers that travel in one, and states that are one."""

import triton
import triton.language as tl


def hidden(number: int) -> int:
    """Triton compiles anew when a number in a tuple is 1 or a multiple of 16, so numbers travel as odd ones above 1."""
    return 2 * number + 3


@triton.jit
def revealed(number: tl.tensor) -> tl.tensor:
    return ((number >> 1) - 1).to(tl.int64)


@triton.jit
def chosen(condition: tl.tensor, state: tl.tuple, otherwise: tl.tuple) -> tl.tuple:
    result: tl.tuple = ()
    for i in tl.static_range(len(state)):
        result += (tl.where(condition, state[i], otherwise[i]),)
    return result
