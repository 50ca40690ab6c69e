"""Find the shapes in a model. That needs functions inlined, and it is done on a copy, which it fills with notes."""

from collections.abc import Callable, Iterator, Mapping

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass
from onnx_ir.passes.common.naming import SimpleNameGenerator
from onnx_shape_inference import OpUsageError, ShapeInferenceError, infer_symbolic_shapes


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


def _resize(value: ir.Value, axis: int, size: int | None) -> None:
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
            _resize(value, axis, size)


def _carried(model: ir.Model) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Each variable that a loop carries: as it enters the body, and as it leaves."""
    for node in model.graph.all_nodes():
        if (node.domain, node.op_type) == ("", "Loop") and (body := node.attributes.get_graph("body")) is not None:
            yield from zip(body.inputs[2:], body.outputs[1:])


def _forget_doubts(model: ir.Model) -> None:
    """Take out what only looks like knowledge: -1 as a size, and the defaults of inputs."""
    for value in values(model):
        for axis, size in enumerate(value.shape or ()):
            if isinstance(size, int) and size < 0:
                _resize(value, axis, None)
    if model.ir_version >= 4:  # before that, every weight had to be listed as an input
        for value in model.graph.inputs:
            if value.is_initializer():
                model.graph.initializers.pop(value.name or "").const_value = None


def inferred(model: ir.Model) -> tuple[ir.Model, str | None]:
    """A copy with its shapes filled in, and the fault, if one stopped that part of the way through."""
    declared = model.clone()
    _forget_doubts(declared)
    while True:
        copy, fault = declared.clone(), None
        try:
            infer_symbolic_shapes(copy, warn_on_missing=False, adopt_declared_symbols=False)
        except (ShapeInferenceError, OpUsageError) as error:
            fault = str(error).strip().partition("\n")[0]
        if not _widen(declared, copy):
            return copy, fault


def _widen(declared: ir.Model, found: ir.Model) -> bool:
    """Inference sees only a loop's first turn. Declare unknown each size that a turn may change, if there is any."""
    changed = False
    for (variable, _), (before, after) in zip(_carried(declared), _carried(found)):
        sizes, next_sizes = list(before.shape or ()), dict(enumerate(after.shape or ()))
        steady = [size if isinstance(size, int) and size == next_sizes.get(i) else None for i, size in enumerate(sizes)]
        if any(isinstance(size, int) and kept is None for size, kept in zip(sizes, steady)):
            variable.shape, changed = ir.Shape(steady), True
    return changed
