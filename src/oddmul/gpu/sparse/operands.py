"""The types in which kernels take features, add them up and number their rows."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from oddmul.arrays import torch_dtype

MOST_ROWS = 2**31 - 2


def converted(x: Tensor, dtype: np.dtype | torch.dtype) -> Tensor:
    """A contiguous tensor of `dtype`."""
    return x.to(torch_dtype(dtype) if isinstance(dtype, np.dtype) else dtype).contiguous()


def sum_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


@triton.jit
def sums(features: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """Zeros, in the type in which what `features` points to is added up."""
    return tl.zeros(shape, tl.float64 if features.dtype.element_ty == tl.float64 else tl.float32)


def require_numbering(count: int) -> None:
    if count > MOST_ROWS:
        raise ValueError(f"this needs {count} rows to be numbered, and a GPU takes 2**31 - 2; pass fewer at a time")
