"""The matrix products that BLAS leaves out: ±1, Boolean, GF(2) and any semiring."""

from oddmul import binary, boolean, gf2, reduce, semiring, sparse, tiling
from oddmul.bits import BitMatrix, hstack, vstack
from oddmul.cpu.threads import get_num_threads, set_num_threads

__version__ = "0.1.0"
__all__ = [
    "BitMatrix",
    "binary",
    "boolean",
    "get_num_threads",
    "gf2",
    "hstack",
    "reduce",
    "semiring",
    "set_num_threads",
    "sparse",
    "tiling",
    "vstack",
]
