"""A whole reduction of arrays in one layout: checked and planned once, and then quick to run again."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oddmul import arrays, cpu
from oddmul.cpu.reduction import scan
from oddmul.cpu.target import Target
from oddmul.monoid import widened
from oddmul.reduce import layout
from oddmul.reduce.layout import Arrays, Extent, Form
from oddmul.reduce.stages import Stages


class Call:
    def __init__(self, target: Target, stages: Stages, forms: tuple[Form, ...], sizes: Extent) -> None:
        stages.require_values(sizes.length)
        self.stages, self._sizes = stages, sizes
        places = layout.new_places(sizes, stages.result_dtypes)
        self._plan: Any = None
        if 0 not in sizes.whole:
            job = stages.monoid, sizes, forms, places
            self._plan = (stages.picks and scan.plan(layout.problem(*job), stages.picks)) or layout.plan(target, *job)
        self.workspace_bytes = self._plan.workspace_bytes if self._plan else 0

    def __call__(self, inputs: Arrays, out: Any, tensor: bool, progress: bool) -> Any:
        stages, (_, _, shape, length) = self.stages, self._sizes
        outs, given = self._outs(out) if out is not None else ((), ())
        outputs = [_buffer(x, inputs) for x in given] or [np.empty(shape, dtype) for dtype in stages.result_dtypes]
        with cpu.running(progress, outputs[0].size * length, tensor):
            if self._plan and out is None:
                self._plan.run(stages.slots, inputs, outputs, length)
            else:
                layout.fill(stages.monoid, stages.slots, self._sizes, inputs, outputs, length)
        if out is None:
            results = [arrays.outward(x, tensor) for x in outputs]
        else:
            results = [arrays.deliver(*each, tensor) for each in zip(outputs, outs, given)]
        return tuple(results) if stages.several else results[0]

    def _outs(self, out: Any) -> tuple[tuple, Arrays]:
        """The user's `out` as a tuple, and the arrays behind it."""
        outs = as_outs(out, self.stages)
        given = [arrays.numeric_out(x, self._sizes.result) for x in outs]
        require_room(self.stages, [x.dtype for x in given], given)
        return outs, given


def as_outs(out: Any, stages: Stages) -> tuple:
    outs, wanted = out if isinstance(out, tuple) else (out,), len(stages.result_dtypes)
    if len(outs) != wanted:
        raise ValueError(f"out holds {len(outs)}; pass a tuple of {wanted}, one for each result")
    return outs


def require_room(stages: Stages, dtypes: Sequence[np.dtype], memory: Arrays) -> None:
    """Check that each `out` can hold its result. Only the addresses of `memory` are used."""
    for i, (dtype, result) in enumerate(zip(dtypes, map(widened, stages.result_dtypes))):
        if widened(dtype).kind != "f" and not np.can_cast(result, dtype):
            raise TypeError(f"out has dtype {dtype}; pass floats, or a type that holds any {result}")
        if any(np.shares_memory(memory[i], other) for other in memory[:i]):
            raise ValueError("the arrays in out overlap; give each result memory of its own")


def _buffer(out: np.ndarray, inputs: Arrays) -> np.ndarray:
    return arrays.result_buffer(out if out.dtype.isnative else None, out.shape, out.dtype.newbyteorder("="), *inputs)
