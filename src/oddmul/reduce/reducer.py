"""What the built-in reductions and the user's own have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from oddmul.cpu import target as targets
from oddmul.cpu.target import Target
from oddmul.reduce import layout
from oddmul.reduce.call import Call
from oddmul.reduce.layout import Arrays, Form
from oddmul.reduce.stages import Stages, operand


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

    def _prepared(self, inputs: Sequence[Any], axis: Any, keepdims: Any, options: tuple) -> tuple[Call, Arrays]:
        self._require_arity(len(inputs))
        if not isinstance(keepdims, (int, np.bool_)):
            raise TypeError(f"keepdims is {keepdims!r}; pass True or False, and other options by keyword")
        given = [operand(x, "x") for x in inputs]
        return _call(targets.current(), self, layout.forms(given), layout.hashable_axis(axis), keepdims, options), given


@lru_cache(maxsize=1024)
def _call(target: Target, reducer: Reducer, forms: tuple[Form, ...], axis: Any, keepdims: bool, options: tuple) -> Call:
    shapes, _, dtypes = zip(*forms)
    sizes = layout.extent(shapes, axis, keepdims)
    return Call(target, reducer._typed(dtypes, sizes.length, *options), forms, sizes)
