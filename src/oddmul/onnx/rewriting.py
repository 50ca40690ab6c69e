"""Replace each product by its tiles, and drop the weights that were cut."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from oddmul.onnx import shapes, weights
from oddmul.onnx.building import Builder
from oddmul.onnx.limits import Limits
from oddmul.onnx.planning import Decision, NodePlan
from oddmul.onnx.products import BIAS, Product, is_product


def rewrite(model: ir.Model, decisions: list[Decision], limits: Limits) -> None:
    shapes.pin(model, limits.dims)
    if any(decision.inlined and decision.plan.cuts for decision in decisions):
        shapes.inline(model, is_product)
    else:
        decisions = [decision for decision in decisions if not decision.inlined]
    builder, nodes = Builder(model, limits.max_fan_in), list(filter(is_product, model.graph.all_nodes()))
    for node, (plan, product, _) in zip(nodes, decisions, strict=True):
        if plan.cuts:
            builder.anchor = node
            _replace(node, _tiles(builder, node, plan, product))


def _tiles(builder: Builder, node: ir.Node, plan: NodePlan, product: Product) -> ir.Value:
    cuts, inputs = {letter: along.sizes for letter, along in plan.cuts.items()}, list(node.inputs)
    m, n, k = (range(len(cuts.get(letter, [0]))) for letter in "mnk")
    if loose := cuts.keys() & set(product.loose):
        shape = tuple(plan.cuts[letter].size if letter in loose else 1 for letter in product.letters)
        inputs[BIAS] = builder.node("Expand", inputs[BIAS], builder.constant(shape))
    pieces = [builder.follow(value, links, cuts) for value, links in zip(inputs, product.inputs)]
    # Partial sums must not be rounded to 8 bits, so they are taken in int32 and requantized together.
    widened = node.op_type == "QLinearMatMul" and "k" in cuts

    def operands(place: dict[str, int]) -> list[ir.Value | None]:
        return [piece(place) for piece in pieces]

    def tile(**place: int) -> ir.Value:
        name, x = f"{plan.name}/{''.join(f'{letter}{place[letter]}' for letter in cuts)}", operands(place)
        if widened:
            return builder.node("MatMulInteger", x[0], x[3], x[2], x[5], name=name)
        if node.op_type == "Gemm" and place["k"]:  # the bias is added once
            del x[BIAS:]
        return builder.node(node.op_type, *x, name=name, **node.attributes)

    def block(i: int, j: int) -> ir.Value:
        total = builder.add([tile(m=i, n=j, k=step) for step in k])
        return _requantize(builder, product, total, operands({"m": i, "n": j, "k": 0})) if widened else total

    axes = {letter: link.axis for letter, link in product.output.items()}
    return builder.concat([builder.concat([block(i, j) for j in n], axes.get("n", 0)) for i in m], axes.get("m", 0))


def _requantize(builder: Builder, product: Product, total: ir.Value, inputs: Sequence[ir.Value | None]) -> ir.Value:
    """The end of QLinearMatMul. The steps are in onnxruntime's order, so that they round as its own do."""

    def parameter(position: int) -> ir.Value:
        value, shape = inputs[position], product.shapes[position]
        assert value is not None
        if shape and product.is_single(position):  # broadcasting it could raise the rank of the result
            return builder.shared("Reshape", value, builder.constant(()))
        if position == 1 and len(shape or ()) == 1 and "n" in product.letters:  # one for each row
            return builder.shared("Reshape", value, builder.constant((-1, 1)))
        return value

    scale = builder.shared("Div", builder.shared("Mul", parameter(1), parameter(4)), parameter(6))
    if product.dtypes[6] != ir.DataType.FLOAT:
        scale = builder.shared("Cast", scale, to=ir.DataType.FLOAT)
    scaled = builder.node("Mul", builder.node("Cast", total, to=ir.DataType.FLOAT), scale)
    return builder.node("QuantizeLinear", scaled, builder.constant(1.0, np.float32), parameter(7))


def _replace(node: ir.Node, result: ir.Value) -> None:
    """The last of the new nodes takes over the output of the old, and what was written about both."""
    (old,), last = node.outputs, result.producer()
    assert last is not None
    for new, original in (result, old), (last, node):
        new.doc_string = original.doc_string
        new.metadata_props.update(original.metadata_props)
        new.meta.update(original.meta)
    result.name, result.type, result.shape = old.name, old.type, old.shape
    old.replace_all_uses_with(result, replace_graph_outputs=True)
    _remove(node)


def _remove(node: ir.Node) -> None:
    """Take out a node, and the weights that only it used."""
    inputs = dict.fromkeys(node.inputs)
    assert node.graph is not None
    node.graph.remove(node, safe=True)
    for value in inputs:
        if value is None or value.graph is None or value.uses() or value.is_graph_output():
            continue
        if weights.shape_of(value) is not None:
            if producer := value.producer():
                _remove(producer)
            else:
                value.graph.initializers.pop(value.name or "")
