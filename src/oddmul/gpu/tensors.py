"""Tensors on a GPU, on their way in and out: the twin of the second half of `arrays`."""

from typing import Any

import numpy as np
import torch

from oddmul import arrays


def checked_out(out: torch.Tensor, shape: tuple[int, ...]) -> np.dtype:
    """Check a user's `out`, which `arrays.gpu_of` has seen, and give its dtype."""
    if not isinstance(out, torch.Tensor):
        raise TypeError(f"out is a {type(out).__name__}; pass a tensor")
    dtype = arrays.dtype_of(out, "out")
    arrays.require_plain_out(out)
    arrays.require_shape(tuple(out.shape), shape)
    arrays.require_distinct(out.shape, out.stride(), 1)
    return dtype


def result_buffer(out: Any, shape: tuple[int, ...], dtype: np.dtype, *inputs: torch.Tensor) -> torch.Tensor:
    """Where a kernel may write: `out`, unless there is none or it overlaps an input."""
    if out is None or any(arrays.overlap(out, x) for x in inputs):
        return torch.empty(shape, dtype=arrays.torch_dtype(dtype), device=inputs[0].device)
    return out


def deliver(result: torch.Tensor, out: Any) -> torch.Tensor:
    if out is None:
        return result
    if result is not out:
        out.copy_(result)
    torch.autograd.graph.increment_version(out)  # autograd must notice if it had saved the old contents
    return out
