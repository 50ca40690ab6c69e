"""What takes counted distances, and the sinks that write them all into a matrix."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from oddmul.cpu.fetch import prefetch
from oddmul.cpu.staging import (
    INDEX,
    Value,
    constant,
    greatest,
)
from oddmul.cpu.views import Arguments, Layout

FLOAT = np.dtype("float64")


class Counted(NamedTuple):
    """Results for one row and a vector of columns, of which only the first `present` are real unless it is None."""

    row: Value
    column: Value
    present: Value | None
    distance: Value
    weights: Value | None  # for Tanimoto, the ones in both rows together

    def similarity(self, dtype: Any) -> Value:
        assert self.weights is not None
        twice_both, twice_either = self.weights - self.distance, greatest(self.weights + self.distance, 1)
        return twice_both.astype(dtype) / twice_either.astype(dtype)


class Sink(ABC):
    """The constructor takes the sink's arrays from the arguments. `form` is its compile-time data."""

    filters = False  # whether it drops most results at a glance, and so likes them many and narrow

    @abstractmethod
    def __init__(self, arguments: Arguments, form: Any) -> None: ...

    @abstractmethod
    def put(self, counted: Counted, bits: Value) -> None: ...

    def choose(self, member: Value) -> None:  # noqa: B027
        """Turn to one product of the batch."""

    def prefetch(self, row: Value, column: Value, count: int) -> None:  # noqa: B027
        """These results will be put soon."""

    def close(self) -> None:  # noqa: B027
        """The task has no more results."""


class Scores(Sink):
    """A matrix of one metric: "hamming", "signs" or "tanimoto"."""

    def __init__(self, arguments: Arguments, form: tuple[str, Layout, bool]) -> None:
        self.metric, out, self.long = form  # float32 cannot hold the counts of long rows
        self.out = self.batch = arguments.matrix(out)
        self.dtype = out.dtype.newbyteorder("=")

    def choose(self, member: Value) -> None:
        self.member, self.out = member, self.batch.member(member)

    def prefetch(self, row: Value, column: Value, count: int) -> None:
        if self.out.layout.rows_dense:
            prefetch(self.out.at(row, column), count)

    def score(self, counted: Counted, bits: Value) -> Value:
        if self.metric == "tanimoto":
            return counted.similarity(FLOAT if self.long else self.dtype)
        distance = counted.distance
        return distance if self.metric == "hamming" else bits.astype(distance.dtype) - 2 * distance

    def put(self, counted: Counted, bits: Value) -> None:
        self.out.store(counted.row, counted.column, self.score(counted, bits).astype(self.dtype), counted.present)


class Features(Scores):
    """A layer's outputs, a channel to a row: `(product + offsets[channel, kinds[column]]) * scale + bias`.

    The batch is (images, groups). Offsets undo what padding added, and `kinds` has a spare vector at its end.
    """

    def __init__(self, arguments: Arguments, form: tuple[Layout, bool]) -> None:
        super().__init__(arguments, ("signs", form[0], False))
        self.offsets, self.kinds = arguments.matrix(Layout(np.dtype("int32"), 2, True, False)), arguments.pointer(INDEX)
        self.affine = [arguments.pointer(self.dtype) for _ in range(2 * form[1])]

    def score(self, counted: Counted, bits: Value) -> Value:
        channel = self.member % self.batch.shape[1] * self.out.rows + counted.row
        result, offsets = super().score(counted, bits), constant(0, "int32", len(counted.distance))
        for lane in range(len(result)):
            offsets = offsets.with_lane(lane, self.offsets.at(channel, self.kinds[counted.column + lane]).load())
        result = (result + offsets.astype(result.dtype)).astype(self.dtype)
        return result * self.affine[0][channel] + self.affine[1][channel] if self.affine else result


class Scaled(Scores):
    """A layer's outputs, a channel to a column, or to a row if `swapped`: `product * scale + bias`.

    Scale and bias have a spare vector at their ends.
    """

    def __init__(self, arguments: Arguments, form: tuple[Layout, bool]) -> None:
        super().__init__(arguments, ("signs", form[0], False))
        self.swapped, self.affine = form[1], [arguments.pointer(self.dtype) for _ in range(2)]

    def score(self, counted: Counted, bits: Value) -> Value:
        result = super().score(counted, bits).astype(self.dtype)
        scale, bias = (
            at[counted.row] if self.swapped else (at + counted.column).load(len(result)) for at in self.affine
        )
        return result * scale + bias
