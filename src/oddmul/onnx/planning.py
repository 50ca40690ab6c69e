"""Decide how each product in a model is cut, or say why it cannot be."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import onnx_ir as ir

from oddmul import tiling
from oddmul.onnx import inference, shapes
from oddmul.onnx.limits import Limits
from oddmul.onnx.products import Product, Size, is_product


@dataclass(frozen=True)
class NodePlan:
    """What happens to one product.

    Attributes:
        name: The node's name or, if it has none, its output's.
        shape: M, N and K. A symbolic dimension is given by its name, or as "?".
        cuts: The cuts of "m", "n" and "k", for those that are cut.
        notes: Where the tiles may fall short of what was asked for, and why.
    """

    name: str
    op_type: str
    shape: tuple[Size, ...]
    cuts: dict[str, tiling.Cuts] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def tiles(self) -> int:
        return math.prod(cuts.count for cuts in self.cuts.values())

    @property
    def tile_shape(self) -> tuple[Size, ...]:
        """M, N and K of the largest tile."""
        return tuple(self.cuts[x].largest if x in self.cuts else size for x, size in zip("mnk", self.shape))


class Decision(NamedTuple):
    plan: NodePlan
    product: Product
    inlined: bool  # it stands in a function


def _cut(product: Product, limits: Limits, grains: dict[str, int]) -> dict[str, tiling.Cuts]:
    """A symbolic dimension counts as 1."""
    sizes = {letter: size if isinstance(size, int) else 1 for letter, size in product.sizes.items()}
    keywords: dict[str, Any] = {"max_bytes": limits.max_bytes}
    for letter, size in sizes.items():
        largest, align = limits.largest(letter), math.lcm(limits.alignment(letter), grains.get(letter, 1))
        if letter in product.whole and largest and size > largest:
            raise ValueError(f"{letter.upper()} is {size}, over max_{letter}={largest}, but {product.whole[letter]}")
        keywords |= {f"max_{letter}": largest, f"align_{letter}": size + 1 if letter in product.whole else align}
    left, right, result = product.itemsizes
    try:
        plan = tiling.plan(*sizes.values(), itemsize=(left, right, result), **keywords)
        if plan.k.count > 1 and product.op_type == "QLinearMatMul":  # its partial sums are int32
            plan = tiling.plan(*sizes.values(), itemsize=(left, right, 4 * result), **keywords)
    except ValueError as error:
        reasons = [f"{letter.upper()} stays whole, as {reason}" for letter, reason in product.whole.items()]
        raise ValueError(". ".join([str(error), *reasons[-1:]])) from None
    return {letter: cuts for letter, cuts in zip("mnk", plan) if cuts.count > 1}


def _notes(product: Product, limits: Limits) -> list[str]:
    notes = []
    for letter, size in product.sizes.items():
        name, align = letter.upper(), limits.alignment(letter)
        if isinstance(size, str) and (limits.largest(letter) or limits.max_bytes):
            notes.append(f"{name} is {'unknown' if size == '?' else f'symbolic ({size})'}, and is left whole")
        elif isinstance(size, int) and size % align:
            notes.append(f"{name} is {size}, so its last tile is not a multiple of {align}")
    if limits.max_bytes and any(isinstance(size, str) for size in (*product.batch, *product.sizes.values())):
        notes.append("max_bytes counts each symbolic dimension as 1")
    return notes


def _plan(name: str, product: Product, limits: Limits, fault: str | None) -> NodePlan:
    cuts, notes = None, _notes(product, limits)
    with suppress(ValueError):
        cuts = _cut(product, limits, product.grains)
    if cuts is None:  # the grains are a preference, and the limits are not
        cuts = _cut(product, limits, {})
    if fault and "?" in product.sizes.values():
        notes.append(f"shape inference failed at {fault}")
    return NodePlan(name, product.op_type, tuple(product.sizes.values()), cuts, tuple(notes))


def _joins(pieces: int, fan_in: int | None) -> int:
    return -(-(pieces - 1) // ((fan_in or pieces + 1) - 1))


def _new_nodes(plan: NodePlan, fan_in: int | None) -> int:
    """The tiles, the additions along K, and the joins along N and then M."""
    m, n, k = (plan.cuts[letter].count if letter in plan.cuts else 1 for letter in "mnk")
    return m * n * (2 * k - 1) + m * _joins(n, fan_in) + _joins(m, fan_in) if plan.cuts else 0


def _chosen(nodes: list[ir.Node], limits: Limits) -> set[ir.Node]:
    if limits.nodes is None:
        return set(nodes)
    named = [(x.name, node) for node in nodes for x in (node, *node.outputs) if x.name]  # type: ignore[attr-defined]
    chosen = set()
    for pattern in limits.nodes:
        found = [node for name, node in named if name == pattern]
        found = found or [node for name, node in named if fnmatchcase(name, pattern)]
        if not found:
            raise ValueError(f"nodes has {pattern!r}, which matches no product; a plan without it lists their names")
        chosen.update(found)
    return chosen


def _shaped(model: ir.Model, dims: Mapping[str, int]) -> tuple[ir.Model, inference.Faults]:
    flat = model.clone()
    for node in flat.graph.all_nodes():
        node.meta["outside functions"] = True
    shapes.pin(flat, dims)
    shapes.inline(flat, is_product)
    return inference.inferred(flat)


def decide(model: ir.Model, limits: Limits) -> list[Decision]:
    """One decision for each product, in the order of the graph with its functions inlined. `model` is not changed."""
    shaped, faults = _shaped(model, limits.dims)
    if faults and limits.dims and (caused := faults.keys() - _shaped(model, {})[1].keys()):
        raise ValueError(f"the model's shapes do not work out with dims={dict(limits.dims)}, at {faults[min(caused)]}")
    fault = next(iter(faults.values()), None)
    nodes = list(filter(is_product, shaped.graph.all_nodes()))
    chosen, symbols, decisions = _chosen(nodes, limits), shapes.free_dimensions(model), []
    for node in nodes:
        name = shapes.label(node)
        try:
            product = Product(node, shapes.opset(shaped), symbols)
            plan = _plan(name, product, limits if node in chosen else Limits(), fault)
        except (ValueError, TypeError) as error:  # onnx-ir raises the second for an attribute of the wrong kind
            raise ValueError(f"{node.op_type} node {name!r}: {error}") from None
        decisions.append(Decision(plan, product, "outside functions" not in node.meta))
    if (count := sum(_new_nodes(x.plan, limits.max_fan_in) for x in decisions)) > limits.max_nodes:
        worst = max((x.plan for x in decisions), key=lambda plan: plan.tiles)
        raise ValueError(
            f"the plan needs {count:,} nodes, with {worst.tiles:,} tiles for {worst.name!r} alone, "
            f"and max_nodes is {limits.max_nodes:,}; allow larger tiles, or raise max_nodes"
        )
    return decisions
