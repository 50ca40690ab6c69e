"""When a call must go through `torch.ops`, whose dispatcher would cost a small layer much of its time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oddmul.arrays import untraced


def is_traced(*operands: Any) -> bool:
    """Whether something records operations or stands in for tensors, as `torch.compile` and `torch.export` do."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack():
        return True
    if torch._C._are_functorch_transforms_active():
        return True
    return any(type(x) not in (Tensor, torch.nn.Parameter) or x.is_meta for x in operands if isinstance(x, Tensor))


def operator(name: str, result: Callable[..., Tensor]) -> Callable:
    """Make a function with no gradients an operator. `result` takes its arguments, and gives an empty result."""

    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        # Reading an error flag waits for the GPU, which a CUDA graph cannot record.
        tags, direct = [torch.Tag.cudagraph_unsafe], untraced(function)
        registered = torch.library.custom_op(f"oddmul::{name}", function, mutates_args=(), tags=tags)
        registered.register_fake(result)
        return lambda *operands: (registered if is_traced(*operands) else direct)(*operands)

    return register
