"""The kernels that serve packed bits, chosen by where those live."""

from typing import Any

import numpy as np

from oddmul.cpu import packing as on_cpu
from oddmul.packed import Packed


def packing(memory: Any) -> Any:
    """The `packing` module for an array on the host or a tensor on a GPU."""
    if isinstance(memory, np.ndarray):
        return on_cpu
    from oddmul.gpu import packing

    return packing


def copy(out: Packed, source: Packed) -> Packed:
    return packing(out.words).copy(out, source)


def by_rows(bits: Packed) -> Packed:
    return packing(bits.words).by_rows(bits)
