"""Start kernels on their tensors' device and its current stream."""

from functools import cache
from typing import Any

import torch

MOST_PROGRAMS = 2**31 - 1
_USUAL_PROCESSORS = 128  # for the interpreter, so that it cuts work as a large GPU would
# NVIDIA's library would take subnormal numbers as 0, in `ceil` and `log` for example. AMD's has no such option.
_EXACT = {"enable_fp_fusion": False, **({} if torch.version.hip else {"enable_reflect_ftz": False})}


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """Run `programs` copies of a kernel whose first argument is a tensor, or a tuple that starts with one.

    The grid has one axis, as the other two stop at 65,535. Multiplications and additions are fused only where a
    kernel says `tl.fma` or `tl.dot`, so that operators round as they do in NumPy.
    """
    first = arguments[0]
    while isinstance(first, tuple):
        first = first[0]
    if programs > MOST_PROGRAMS:
        raise ValueError(f"this call needs {programs} GPU programs, and {MOST_PROGRAMS} is the most; cut it into parts")
    if programs:
        with torch.cuda.device_of(first):
            kernel[(programs,)](*arguments, **{**_EXACT, **constants})


@cache
def processors(device: torch.device) -> int:
    """How many multiprocessors there are to keep busy."""
    return (
        torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else _USUAL_PROCESSORS
    )


def blocks(size: int, each: int) -> int:
    return -(-size // each)


def power_of_two(size: int, least: int, most: int) -> int:
    """The tile size that just holds `size`. Kernels compile for each, so there must be few."""
    return min(most, max(least, 1 << max(size - 1, 0).bit_length()))
