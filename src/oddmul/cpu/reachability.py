"""Transitive closure of a graph, as rows of bits.

One depth-first search finds the strongly connected components (Tarjan), each after all that it leads to. A
component's row is then the OR of those components' rows. They are taken latest first, which leaves out every one
that another already covers.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from oddmul.cpu import compressed, packing, threads
from oddmul.cpu.compile import kernel
from oddmul.cpu.staging import (
    BOOL,
    INDEX,
    WORD,
    Pointer,
    Value,
    Variable,
    branches,
    call,
    constant,
    index,
    least,
    loop,
    repeat,
    target,
    when,
)
from oddmul.cpu.vector import any_lane, set_bits, trailing_zeros
from oddmul.cpu.views import Arguments
from oddmul.packed import Compressed, Packed

_ALIGN = 512  # bits; rows are padded with zeros to whole vectors
_BUDGET = 1 << 26  # words to read before coming back to Python


def _bit(position: Value) -> Value:
    return constant(1, WORD) << (position & 63).astype(WORD)


def _taken_downward(bits: Pointer, word: Value) -> Iterator[Value]:
    """A loop that clears the ones of a word, highest first, and gives their positions."""
    with repeat(lambda: bits[word] != 0):
        position = 64 * word + 63 - index(call("llvm.ctlz", bits[word], constant(0, BOOL)))
        bits[word] ^= _bit(position)
        yield position


class _Search(ABC):
    """All its state is in arrays, so that it can stop and go on."""

    def __init__(self, arguments: Arguments) -> None:
        self.rows, sets, lists, self.saved = (arguments.pointer(dtype) for dtype in (WORD, WORD, INDEX, INDEX))
        self.n, self.words, self.reflexive, self.budget = arguments.integers(4)
        # Finished nodes; the ranks of those that a component points to; which words of that are not 0; a spare row.
        self.finished, self.targets, self.summary, self.sum = (sets + i * self.words for i in range(4))
        # For each node: when it was found (from 1), the earliest open node that it reaches, where its row has been
        # read to, and its rank among the finished. Then the path, the open nodes, and the finished in order.
        self.found, self.low, self.cursor, self.rank, self.path, self.open, self.order = (
            lists + i * self.n for i in range(7)
        )
        self.counters = self.root, self.seen, self.depth, self.opened, self.done = [
            Variable(self.saved[i]) for i in range(5)
        ]
        self.lanes, self.spent = target().lanes(8), Variable(0)

    def row(self, node: Value) -> Pointer:
        return self.rows + node * self.words

    def run(self) -> Value:
        with repeat(lambda: (self.done.value < self.n) & (self.spent.value < self.budget)):
            with when(self.depth.value == 0):
                with repeat(lambda: self.found[self.root.value] != 0):
                    self.root.value += 1
                self._enter(self.root.value)
            node = self.path[self.depth.value - 1]
            child = self._next_child(node)
            for descends in branches(child >= 0):
                if descends:
                    self._enter(child)
                else:
                    self._leave(node)
        for i, counter in enumerate(self.counters):
            self.saved[i] = counter.value
        return self.done.value

    def _enter(self, node: Value) -> None:
        self.seen.value += 1
        self.found[node] = self.low[node] = self.seen.value
        self.path[self.depth.value] = self.open[self.opened.value] = node
        self.depth.value += 1
        self.opened.value += 1
        self.spent.value += self.words

    @abstractmethod
    def _next_child(self, node: Value) -> Value:
        """The next neighbour not yet found, or -1. Open ones passed on the way go to `_meet`."""

    @abstractmethod
    def _gather(self, root: Value, members: tuple[Value, Value]) -> None:
        """Make the row of a component's root. Its members are a span of the open nodes."""

    def _meet(self, node: Value, other: Value, child: Variable) -> None:
        self.spent.value += 1
        for new in branches(self.found[other] == 0):
            if new:
                child.value = other
            else:
                self.low[node] = least(self.low[node], self.found[other])

    def _leave(self, node: Value) -> None:
        self.depth.value -= 1
        for is_root in branches(self.low[node] == self.found[node]):
            if is_root:
                self._close(node)
            else:
                parent = self.path[self.depth.value - 1]
                self.low[parent] = least(self.low[parent], self.low[node])

    def _vectors(self) -> Iterator[Value]:
        self.spent.value += self.words
        return loop(0, self.words, self.lanes)

    def _add(self, to: Pointer, row: Pointer) -> None:
        for i in self._vectors():
            (to + i).store((to + i).load(self.lanes) | (row + i).load(self.lanes))

    def _aim_at(self, node: Value) -> None:
        rank = self.rank[node]
        self.targets[rank >> 6] |= _bit(rank)
        self.summary[rank >> 12] |= _bit(rank >> 6)
        self.spent.value += 2

    def _add_targets(self, to: Pointer) -> None:
        """`to` starts empty."""
        last = self.done.value >> 12
        for back in loop(0, last + 1):
            for word in _taken_downward(self.summary, last - back):
                for rank in _taken_downward(self.targets, word):
                    other = self.order[rank]
                    with when(to[other >> 6] & _bit(other) == 0):
                        self._add(to, self.row(other))

    def _close(self, root: Value) -> None:
        """`root` and the open nodes after it are a component."""
        own, stop, first = self.row(root), self.opened.value, Variable(self.opened.value - 1)
        with repeat(lambda: self.open[first.value] != root):
            first.value -= 1
        self._gather(root, (first.value, stop))
        with when(self.reflexive != 0):
            own[root >> 6] |= _bit(root)
        for i in loop(first.value, stop):
            member = self.open[i]
            with when(member != root):
                self._add(self.row(member), own)
            self.finished[member >> 6] |= _bit(member)
            self.rank[member], self.order[self.done.value] = self.done.value, member
            self.done.value += 1
        self.opened.value = first.value


class _InPlace(_Search):
    """A node's row holds its edges until it is finished."""

    def _next_child(self, node: Value) -> Value:
        row, position, child = self.row(node), Variable(self.cursor[node]), Variable(-1)
        with repeat(lambda: (child.value < 0) & (position.value < self.n)):
            word = position.value >> 6
            ones = Variable(row[word] & ~self.finished[word] & ~(_bit(position.value) - 1))
            position.value = 64 * (word + 1)
            with repeat(lambda: (child.value < 0) & (ones.value != 0)):
                self._meet(node, 64 * word + index(trailing_zeros(ones.value)), child)
                ones.value &= ones.value - 1
        self.cursor[node] = child.value + 1
        return child.value

    def _gather(self, root: Value, members: tuple[Value, Value]) -> None:
        own = self.row(root)
        for i in loop(members[0] + 1, members[1]):
            self._add(own, self.row(self.open[i]))
        for i in self._vectors():
            (self.sum + i).store(constant(0, WORD, self.lanes))
            with when(any_lane((own + i).load(self.lanes) & (self.finished + i).load(self.lanes))):
                for word in loop(i, i + self.lanes):
                    for bit in set_bits(own[word] & self.finished[word]):
                        self._aim_at(64 * word + bit)
        self._add_targets(self.sum)
        self._add(own, self.sum)


class _FromLists(_Search):
    """The edges are compressed rows, and the rows of bits start empty."""

    def __init__(self, arguments: Arguments, form: compressed.Types) -> None:
        self.edges = compressed.Lists(arguments, form)
        super().__init__(arguments)

    def _is_finished(self, node: Value) -> Value:
        return self.finished[node >> 6] & _bit(node) != 0

    def _next_child(self, node: Value) -> Value:
        (start, stop), child = self.edges.span(node), Variable(-1)
        for edge in loop(start + self.cursor[node], stop, until=lambda: child.value >= 0):
            other, self.cursor[node] = self.edges.column(edge), edge + 1 - start
            with when(~self._is_finished(other)):
                self._meet(node, other, child)
        return child.value

    def _neighbours(self, members: tuple[Value, Value]) -> Iterator[Value]:
        for i in loop(*members):
            yield from self.edges.ones(self.open[i])

    def _gather(self, root: Value, members: tuple[Value, Value]) -> None:
        for other in self._neighbours(members):
            with when(self._is_finished(other)):
                self._aim_at(other)
        self._add_targets(own := self.row(root))
        for other in self._neighbours(members):
            own[other >> 6] |= _bit(other)


def _search(kind: Any, *types: np.dtype) -> Value:
    return kind(Arguments(), *types).run()


def close(graph: Packed | Compressed, reflexive: bool) -> Packed:
    if isinstance(graph, Compressed) and graph.transposed:
        return close(graph.T, reflexive).T
    n, words, done = graph.bits, -(-graph.bits // _ALIGN) * _ALIGN // 64, 0
    result = Packed(Packed.zeros(n, 64 * words).words[:, : (n + 7) // 8], n)
    arrays = [result.words, np.zeros((4, words), np.uint64), np.zeros((7, n), np.int64), np.zeros(5, np.int64)]
    if isinstance(graph, Compressed):
        code, arrays = kernel(_search, _FromLists, compressed.types(graph)), [*graph[:2], *arrays]
    else:
        code = kernel(_search, _InPlace)
        packing.copy(result, graph)
    while done < n:
        before, done = done, threads.run(code, arrays, (n, words, reflexive, _BUDGET))
        threads.report(done - before)
    return result
