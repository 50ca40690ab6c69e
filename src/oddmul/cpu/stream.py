"""The streaming loop for thin products: a few rows against many, with the vector lanes running along K.

The long operand is read where it lies, several rows at once, so nothing is packed and memory sets the pace.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from oddmul.cpu import threads
from oddmul.cpu.compile import kernel
from oddmul.cpu.staging import Index, Value, Variable, cancelled, ceiling, chunks, greatest, least, loop, when
from oddmul.cpu.vector import concatenate, fold_runs
from oddmul.cpu.views import Arguments

BYTES_A_SECOND = 10e9
State = list[Value]


class Dots(ABC):
    """How one kind of product reads, folds and writes. The constructor takes its arrays from the arguments."""

    rows: Value  # the few
    columns: Value  # the many
    depth: Value
    members: Index = 1
    group: int  # columns taken together
    step: int  # how much of K one vector holds

    @abstractmethod
    def __init__(self, arguments: Arguments, recipe: Any) -> None: ...

    def choose(self, member: Value) -> None:  # noqa: B027
        """Turn to one product of the batch."""

    def close(self) -> None:  # noqa: B027
        """The task has no more columns."""

    def steps(self) -> Iterable[tuple[Value, Value | None]]:
        return chunks(0, self.depth, self.step)

    def for_each(self, vector: Value) -> Value:
        return concatenate([vector] * self.group)

    @abstractmethod
    def start(self) -> State:
        """Each vector of the state holds a run of lanes for each column of a group."""

    @abstractmethod
    def advance(self, state: State, row: Value, columns: list[Value], k: Value, count: Value | None) -> State:
        """Fold in one step of K, or its first `count` terms."""

    @abstractmethod
    def merge(self, first: State, second: State) -> State: ...

    @abstractmethod
    def finish(self, state: State, row: Value, column: Value, count: Value | None) -> None:
        """Write the results of a group, or its first `count`, from a state with one lane for each."""


def _stream(kind: type[Dots], recipe: Any, long: bool) -> None:
    arguments = Arguments()
    dots = kind(arguments, recipe)
    groups = ceiling(dots.columns, dots.group)
    first, stop = arguments.span(arguments.integer(), groups * dots.members)
    for member in loop(first // groups, ceiling(stop, groups)):
        dots.choose(member)
        begin, end = (dots.group * (x - member * groups) for x in (first, stop))
        for column, present in chunks(greatest(begin, 0), least(end, dots.columns), dots.group):
            columns = [column + (i if present is None else least(present - 1, i)) for i in range(dots.group)]
            for row in loop(0, dots.rows):
                state = Variable(dots.start())
                for k, count in chunks(0, dots.depth, dots.step, cancelled) if long else dots.steps():
                    state.value = dots.advance(state.value, row, columns, k, count)
                with when(~cancelled()) if long else nullcontext():
                    dots.finish(fold_runs(dots.merge, state.value, dots.group), row, column, present)
    dots.close()


def multiply(
    kind: type[Dots],
    recipe: Any,
    arrays: Sequence[np.ndarray],
    integers: Sequence[int],
    shape: tuple[int, int, int],
    row_bytes: int,
    members: int = 1,
) -> None:
    """Run a product of `shape` (few, many, k), none of them 0."""
    few, many, k = shape
    seconds = members * few * max(many, kind.group) * (row_bytes + 16) / BYTES_A_SECOND
    per_task, tasks = threads.share(members * ceiling(many, kind.group), seconds)
    threads.run(
        kernel(_stream, kind, recipe, row_bytes > 1 << 22),
        arrays,
        (*integers, per_task),
        tasks,
        seconds,
        members * few * many * k,
    )
