"""Make a model ready for its shapes to be found: inline its functions, and pin its symbolic dimensions."""

from collections.abc import Callable, Iterator, Mapping

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass
from onnx_ir.passes.common.naming import SimpleNameGenerator


def values(model: ir.Model) -> Iterator[ir.Value]:
    """Those of the main graph and its subgraphs."""
    for graph in model.graphs():
        yield from graph.inputs
        yield from graph.initializers.values()
        yield from (value for node in graph for value in node.outputs)


def opset(model: ir.Model) -> int:
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx", 0))


def first_line(error: BaseException) -> str:
    """Of the innermost cause, which is the one that says what is wrong."""
    return first_line(error.__cause__) if error.__cause__ else str(error).strip().partition("\n")[0]


def label(node: ir.Node) -> str:
    """Its name or, if it has none, its output's."""
    return node.name or next((value.name for value in node.outputs if value.name), node.op_type)


class _Names(SimpleNameGenerator):
    def generate_node_name(self, node: ir.Node) -> str:
        return label(node)


def inline(model: ir.Model, wanted: Callable[[ir.Node], bool]) -> None:
    """Replace by their bodies the calls that lead to a wanted node. Each call may have other shapes."""
    holders: set[ir.OperatorIdentifier] = set()
    while more := {
        name
        for name, function in model.functions.items()
        if name not in holders and any(wanted(node) or node.op_identifier() in holders for node in function.all_nodes())
    }:
        holders |= more
    if not holders:
        return
    for function in (model.functions[name] for name in holders):
        for node in filter(wanted, function.all_nodes()):
            node.name = f"{function.name}/{node.name or node.op_type}"
    try:
        InlinePass(lambda function: function.identifier() in holders)(model)
    except (ir.passes.PassError, ir.passes.InvariantError, ValueError) as error:
        raise ValueError(f"the model's functions cannot be inlined: {first_line(error)}") from None
    NameFixPass(_Names())(ir.Model(model.graph, ir_version=model.ir_version))  # the other functions stay as they are


def free_dimensions(model: ir.Model) -> dict[str, list[tuple[ir.Value, int]]]:
    """Where each symbolic dimension is declared. One of an input that has no name goes by `input[axis]`."""
    places: dict[str, list[tuple[ir.Value, int]]] = {}
    inputs = set(model.graph.inputs)
    for value in values(model):
        for axis, size in enumerate(value.shape or ()):
            if isinstance(size, ir.SymbolicDim) and size.value:
                places.setdefault(size.value, []).append((value, axis))
            elif value in inputs and (isinstance(size, ir.SymbolicDim) or size < 0):
                places[f"{value.name}[{axis}]"] = [(value, axis)]
    return places


def resize(value: ir.Value, axis: int, size: int | None) -> None:
    value.shape = ir.Shape([size if i == axis else old for i, old in enumerate(value.shape or ())])


def pin(model: ir.Model, dims: Mapping[str, int]) -> None:
    """Give symbolic dimensions a size, wherever the model declares them."""
    places = free_dimensions(model)
    for name, size in dims.items():
        if name not in places:
            choice = [key for key, (first, *_) in places.items() if first[0] in model.graph.inputs]
            raise ValueError(
                f"dims names {name!r}, which is not a symbolic dimension of the model; "
                f"its inputs have {', '.join(map(repr, choice)) or 'none'}"
            )
        for value, axis in places[name]:
            resize(value, axis, size)
