"""Transitive closure of a graph held as rows of bits, in place.

One depth-first search finds the strongly connected components (Tarjan), each after all that it leads to. A
component's row is then the OR of those components' rows. They are taken latest first, which leaves out every one
that another already covers.
"""

from collections.abc import Iterator

import numpy as np

from oddmul.cpu import threads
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
from oddmul.packed import Packed

_ALIGN = 512  # bits; rows are padded with zeros to whole vectors
_BUDGET = 1 << 26  # words to read before coming back to Python


def _bit(position: Value) -> Value:
    return constant(1, WORD) << (position & 63).astype(WORD)


class _Search:
    """All its state is in arrays, so that it can stop and go on."""

    def __init__(self) -> None:
        arguments = Arguments()
        self.rows, sets, lists, self.saved = (arguments.pointer(dtype) for dtype in (WORD, WORD, INDEX, INDEX))
        self.n, self.words, self.reflexive, self.budget = arguments.integers(4)
        # Finished nodes; the ranks of those that a component points to; and its new row.
        self.finished, self.targets, self.sum = (sets + i * self.words for i in range(3))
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

    def _next_child(self, node: Value) -> Value:
        """The next neighbour not yet found, or -1. Open ones passed on the way lower the node's `low`."""
        row, position, child = self.row(node), Variable(self.cursor[node]), Variable(-1)
        with repeat(lambda: (child.value < 0) & (position.value < self.n)):
            word = position.value >> 6
            ones = Variable(row[word] & ~self.finished[word] & ~(_bit(position.value) - 1))
            position.value = 64 * (word + 1)
            with repeat(lambda: (child.value < 0) & (ones.value != 0)):
                other = 64 * word + index(trailing_zeros(ones.value))
                ones.value &= ones.value - 1
                self.spent.value += 1
                for new in branches(self.found[other] == 0):
                    if new:
                        child.value, position.value = other, other + 1
                    else:
                        self.low[node] = least(self.low[node], self.found[other])
        self.cursor[node] = position.value
        return child.value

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

    def _close(self, root: Value) -> None:
        """`root` and the open nodes after it are a component."""
        own, stop, first = self.row(root), self.opened.value, Variable(self.opened.value - 1)
        with repeat(lambda: self.open[first.value] != root):
            self._add(own, self.row(self.open[first.value]))
            first.value -= 1
        for i in self._vectors():
            (self.sum + i).store(constant(0, WORD, self.lanes))
            with when(any_lane((own + i).load(self.lanes) & (self.finished + i).load(self.lanes))):
                for word in loop(i, i + self.lanes):
                    for bit in set_bits(own[word] & self.finished[word]):
                        rank = self.rank[64 * word + bit]
                        self.targets[rank >> 6] |= _bit(rank)
                        self.spent.value += 2
        last = self.done.value >> 6
        for back in loop(0, least(last + 1, self.words)):
            word = last - back
            with repeat(lambda: self.targets[word] != 0):  # noqa: B023
                rank = 64 * word + 63 - index(call("llvm.ctlz", self.targets[word], constant(0, BOOL)))
                self.targets[word] ^= _bit(rank)
                other = self.order[rank]
                with when(self.sum[other >> 6] & _bit(other) == 0):
                    self._add(self.sum, self.row(other))
        self._add(own, self.sum)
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


def _search() -> Value:
    return _Search().run()


def room(n: int) -> Packed:
    """An empty graph whose rows `close` can use."""
    return Packed(Packed.zeros(n, -(-n // _ALIGN) * _ALIGN).words[:, : (n + 7) // 8], n)


def close(graph: Packed, reflexive: bool) -> None:
    """`graph` came from `room`."""
    n, words, done = graph.bits, -(-graph.bits // _ALIGN) * _ALIGN // 64, 0
    arrays = graph.words, np.zeros((3, words), np.uint64), np.zeros((7, n), np.int64), np.zeros(5, np.int64)
    while done < n:
        before, done = done, threads.run(kernel(_search), arrays, (n, words, reflexive, _BUDGET))
        threads.report(done - before)
