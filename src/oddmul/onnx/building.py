"""Add nodes and constants to a model under names that it does not use, and cut and join its values."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from oddmul.onnx import shapes, weights
from oddmul.onnx.weights import Link

Key = TypeVar("Key")
Sizes = tuple[int, ...]
Grid = tuple[tuple[int, Sizes], ...]  # some axes of a value, each with the sizes of its pieces
Pieces = dict[tuple[int, ...], ir.Value]  # by their place along each axis of a grid


class Builder:
    """New nodes go just before `anchor`. New constants go in the main graph, where every subgraph sees them."""

    anchor: ir.Node

    def __init__(self, model: ir.Model, fan_in: int | None) -> None:
        self._model, self._fan_in = model, fan_in
        self._taken = {value.name for value in shapes.values(model)} | {node.name for node in model.graph.all_nodes()}
        self._serials = itertools.count()  # names are short, since each tile needs several
        self._made: dict[tuple, Any] = {}
        self._read = lru_cache(maxsize=2)(weights.contents)  # the pieces of a weight are written one after another

    def _name(self, wanted: str | None = None) -> str:
        while wanted is None or wanted in self._taken:
            wanted = f"t{next(self._serials)}"
        self._taken.add(wanted)
        return wanted

    def _once(self, key: tuple, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _outputs(
        self, op_type: str, inputs: Sequence[ir.Value | None], attributes: Mapping, count: int, name: str | None = None
    ) -> Sequence[ir.Value]:
        outputs = [ir.Value(name=self._name()) for _ in range(count)]
        node = ir.node(op_type, inputs, attributes, outputs=outputs, name=self._name(name) if name else outputs[0].name)
        self.anchor.prepend(node)
        return outputs

    def node(self, op_type: str, *inputs: ir.Value | None, name: str | None = None, **attributes: Any) -> ir.Value:
        return self._outputs(op_type, inputs, attributes, 1, name)[0]

    def shared(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        """As `node`, unless this graph has been given the same one before."""
        key = self.anchor.graph, op_type, inputs, *attributes.items()
        return self._once(key, lambda: self.node(op_type, *inputs, **attributes))

    def _store(self, tensor: ir.TensorProtocol) -> ir.Value:
        graph, value = self._model.graph, ir.Value(name=self._name())
        if self._model.ir_version < 4:  # an initializer would have to be an input too
            graph[0].prepend(ir.node("Constant", [], {"value": tensor}, outputs=[value], name=value.name))
        else:
            value.const_value = tensor
            graph.register_initializer(value)
        return value

    def constant(self, numbers: float | Sizes, dtype: type = np.int64) -> ir.Value:
        return self._once((numbers, dtype), lambda: self._store(ir.Tensor(np.array(numbers, dtype))))

    def concat(self, values: list[ir.Value], axis: int) -> ir.Value:
        return _fold(values, self._fan_in or len(values), lambda group: self.node("Concat", *group, axis=axis))

    def add(self, values: list[ir.Value]) -> ir.Value:
        """As a tree, which rounds less than a chain."""
        return _fold(values, 2, lambda pair: self.node("Add", *pair))

    def follow(
        self, value: ir.Value | None, links: Mapping[Key, Link], cuts: Mapping[Key, Sizes]
    ) -> Callable[[Mapping[Key, int]], ir.Value | None]:
        """Cut an input along the dimensions that it is linked to. The result gives its piece for a place in `cuts`."""
        keys = sorted(links.keys() & cuts.keys(), key=links.__getitem__)
        if value is None or not keys:
            return lambda _: value
        grid = tuple((links[key].axis, tuple(-(-size // links[key].block) for size in cuts[key])) for key in keys)
        pieces = self._cut(value, grid)
        return lambda place: pieces[tuple(place[key] for key in keys)]

    def _cut(self, value: ir.Value, grid: Grid) -> Pieces:
        """Products that cut a value alike share its pieces."""
        if (tensor := weights.stored(value)) is not None:
            return self._once((value, grid), lambda: self._cut_tensor(tensor, grid))
        return self._once(
            (self.anchor.graph, value, grid), lambda: self._cut_sources(value, grid) or self._split(value, grid)
        )

    def _cut_tensor(self, tensor: ir.TensorProtocol, grid: Grid) -> Pieces:
        edges = [[0, size] for size in tensor.shape.numpy()]
        for axis, sizes in grid:
            edges[axis] = [0, *itertools.accumulate(sizes)]
        blocks = itertools.product(*(itertools.starmap(slice, itertools.pairwise(along)) for along in edges))
        return {
            place: self._store(weights.Piece(tensor, block, self._read)) for place, block in zip(_places(grid), blocks)
        }

    def _cut_sources(self, value: ir.Value, grid: Grid) -> Pieces | None:
        """Compute each piece of a weight from pieces of what the weight was computed from, if that is possible."""
        node, cuts = value.producer(), dict(grid)
        if node is None or weights.shape_of(value) is None:
            return None
        sources = weights.sources(node)
        if any(
            size % links[axis].block for links in sources for axis in links.keys() & cuts for size in cuts[axis][:-1]
        ):
            return None
        inputs = [self.follow(x, links, cuts) for x, links in zip(node.inputs, sources)]
        attributes: dict[str, Any] = dict(node.attributes)
        return {
            place: self.node(node.op_type, *(piece(dict(zip(cuts, place))) for piece in inputs), **attributes)
            for place in _places(grid)
        }

    def _split(self, value: ir.Value, grid: Grid) -> Pieces:
        pieces: Pieces = {(): value}
        for axis, sizes in grid:
            pieces = {
                (*place, i): part
                for place, x in pieces.items()
                for i, part in enumerate(self._split_axis(x, axis, sizes))
            }
        return pieces

    def _split_axis(self, value: ir.Value, axis: int, sizes: Sizes) -> Sequence[ir.Value]:
        if len(sizes) == 1:
            return [value]
        step = -(-len(sizes) // (self._fan_in or len(sizes)))
        groups = [sizes[start : start + step] for start in range(0, len(sizes), step)]
        totals = tuple(map(sum, groups))
        if shapes.opset(self._model) < 13:
            parts = self._outputs("Split", [value], {"axis": axis, "split": totals}, len(totals))
        else:
            parts = self._outputs("Split", [value, self.constant(totals)], {"axis": axis}, len(totals))
        return [piece for part, group in zip(parts, groups) for piece in self._split_axis(part, axis, group)]


def _places(grid: Grid) -> list[tuple[int, ...]]:
    return list(itertools.product(*(range(len(sizes)) for _, sizes in grid)))


def _fold(values: list[ir.Value], fan_in: int, join: Callable[[list[ir.Value]], ir.Value]) -> ir.Value:
    """Join neighbours, `fan_in` at a time and level by level, with the fewest joins."""
    while len(values) > fan_in:
        full = len(values) - len(values) % fan_in
        values = [join(values[start : start + fan_in]) for start in range(0, full, fan_in)] + values[full:]
    return join(values) if len(values) > 1 else values[0]
