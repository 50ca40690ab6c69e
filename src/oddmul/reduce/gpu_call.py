"""A whole reduction of tensors on a GPU: the twin of `call`. Importing it imports torch and Triton."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from oddmul import arrays
from oddmul.gpu import launch, operators, tensors
from oddmul.gpu.reduction import plan as planning
from oddmul.monoid import Monoid
from oddmul.progress import bar
from oddmul.reduce import call, layout
from oddmul.reduce.layout import Extent, Form, Place
from oddmul.reduce.stages import Stages


def form(x: torch.Tensor, name: str) -> Form:
    dtype = arrays.dtype_of(x, name)
    return tuple(x.shape), tuple([stride * dtype.itemsize for stride in x.stride()]), dtype


class GpuCall:
    def __init__(self, device: torch.device, stages: Stages, forms: tuple[Form, ...], sizes: Extent) -> None:
        stages.require_values(sizes.length)
        self.stages, self._device, self._forms, self._sizes = stages, device, forms, sizes
        self._plan = self._planned(layout.new_places(sizes, stages.result_dtypes))
        self.workspace_bytes = self._plan.workspace_bytes if self._plan else 0

    def _planned(self, places: tuple[Place, ...]) -> planning.Plan | None:
        if 0 in self._sizes.result:
            return None
        return _plan(launch.processors(self._device), self.stages.monoid, self._sizes, self._forms, places)

    def __call__(self, given: Sequence[torch.Tensor], out: Any, tensor: bool, progress: bool) -> Any:
        stages, shape, inputs = self.stages, self._sizes.result, [arrays.to_memory(x, "x") for x in given]
        if out is None:
            outs, dtypes = (None,) * len(stages.result_dtypes), list(stages.result_dtypes)
        else:
            outs = call.as_outs(out, stages)
            dtypes = [tensors.checked_out(x, shape) for x in outs]
            call.require_room(stages, dtypes, list(map(_addresses, outs)))
        outputs = [tensors.result_buffer(x, shape, dtype, *inputs) for x, dtype in zip(outs, dtypes)]
        plan = self._plan if out is None else self._planned(tuple(form(x, "out")[1:] for x in outputs))
        with bar(1) if progress else nullcontext():
            if plan:
                plan.run(operators.slots_on(stages.slots, self._device), inputs, outputs)
            if progress:
                torch.get_device_module(self._device).synchronize(self._device)
        results = tuple(map(tensors.deliver, outputs, outs))
        return results if stages.several else results[0]


@lru_cache(maxsize=1024)
def _plan(processors: int, monoid: Monoid, sizes: Extent, forms: tuple, places: tuple) -> planning.Plan:
    return planning.plan(layout.problem(monoid, sizes, forms, places), processors)


class _Addresses(np.ndarray):
    """Where a tensor's elements lie, for NumPy to compare. The host must never read them."""

    def __repr__(self) -> str:
        return "<addresses on a GPU>"


def _addresses(x: torch.Tensor) -> np.ndarray:
    shape, strides, dtype = form(x, "out")
    fields = {"version": 3, "shape": shape, "strides": strides, "typestr": dtype.str, "data": (x.data_ptr(), True)}
    return np.asarray(SimpleNamespace(__array_interface__=fields)).view(_Addresses)
