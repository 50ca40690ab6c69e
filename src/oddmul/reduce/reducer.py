"""What the built-in reductions and the user's own have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from oddmul import arrays
from oddmul.cpu import target as targets
from oddmul.reduce import layout
from oddmul.reduce.call import Call
from oddmul.reduce.layout import Form
from oddmul.reduce.stages import Stages, operand, require_no_gradients


class Reducer(ABC):
    """Any reduction: a built-in one, or a `Reduction`."""

    arity: int  # how many arrays it takes

    def stages(self, *dtypes: Any, **options: Any) -> Stages:
        """The reduction on arrays of these dtypes, in stages. A built-in takes its `dtype` and `ddof` here."""
        self._require_arity(len(dtypes))
        return self._typed(tuple(map(layout.real_dtype, dtypes)), None, *self._options(**options))

    def workspace_bytes(self, *inputs: Any, axis: Any = None, **options: Any) -> int:
        """The bytes that a call allocates besides its result. Nothing is read or compiled."""
        return self._prepared(inputs, axis, False, self._options(**options))[0].workspace_bytes

    def _options(self) -> tuple:
        """Check the reduction's own options, and give them as the last arguments of `_typed`."""
        return ()

    @abstractmethod
    def _typed(self, dtypes: tuple[np.dtype, ...], length: int | None, *options: Any) -> Stages:
        """`length` is the number of values in each result, if that is known."""

    def _require_arity(self, count: int) -> None:
        if count != self.arity:
            raise TypeError(f"got {count} arrays, and this reduction reads {self.arity}; pass axis by keyword")

    def _prepared(
        self, inputs: Sequence[Any], axis: Any, keepdims: Any, options: tuple, out: Any = None
    ) -> tuple[Any, Sequence[Any]]:
        """A `Call` or a `GpuCall`, and the inputs as it takes them."""
        self._require_arity(len(inputs))
        if not isinstance(keepdims, (int, np.bool_)):
            raise TypeError(f"keepdims is {keepdims!r}; pass True or False, and other options by keyword")
        axis, outs = layout.hashable_axis(axis), () if out is None else out if isinstance(out, tuple) else (out,)
        if not any(map(arrays.on_gpu, (*inputs, *outs))):
            given = [operand(x, "x") for x in inputs]
            return _call(Call, targets.current(), self, layout.forms(given), axis, keepdims, options), given

        from oddmul.reduce import gpu_call

        device = arrays.gpu_of(**_named("x", inputs), **_named("out", outs))
        for x in inputs:
            require_no_gradients(x, "x")
        forms = tuple([gpu_call.form(x, "x") for x in inputs])
        return _call(gpu_call.GpuCall, device, self, forms, axis, keepdims, options), inputs


def _named(name: str, items: Sequence[Any]) -> dict[str, Any]:
    """A None among them counts as something on the host, and not as left out."""
    return {f"{name}[{i}]" if len(items) > 1 else name: () if x is None else x for i, x in enumerate(items)}


@lru_cache(maxsize=1024)
def _call(
    kind: type, where: Any, reducer: Reducer, forms: tuple[Form, ...], axis: Any, keepdims: bool, options: tuple
) -> Any:
    shapes, _, dtypes = zip(*forms)
    sizes = layout.extent(shapes, axis, keepdims)
    return kind(where, reducer._typed(dtypes, sizes.length, *options), forms, sizes)
