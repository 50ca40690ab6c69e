"""Find the shapes in a model, and keep only the sizes that hold on every run, since a Split must state them.

onnx-shape-inference guesses where it cannot know, believes what a model declares, and stops at the first fault. So in a
copy of the model, each node is followed by one of ours, whose rule of inference is to review that node's shapes.
"""

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
from onnx_shape_inference import (
    OpUsageError,
    ShapeInferenceContext,
    ShapeInferenceError,
    infer_symbolic_shapes,
    registry,
)

from oddmul.onnx import shapes

_DOMAIN = "oddmul"
_MISJUDGED = ("CausalConvWithState", "MelWeightMatrix", "Unique")  # seen in ONNX's conformance cases

Faults = dict[str, str]  # by the label of the node
Sizes = list[Any] | None  # None in the list is an unknown size, and in place of it an unknown rank


def _sizes(value: ir.Value | None) -> Sizes:
    return None if value is None or value.shape is None else list(value.shape)


def _common(first: Sizes, second: Sizes) -> Sizes:
    if first is None or second is None or len(first) != len(second):
        return None
    return [x if x == y else None for x, y in zip(first, second)]


def _integers(context: ShapeInferenceContext, value: ir.Value | None) -> list[Any] | None:
    """What an optional input holds, if that is known."""
    if value is None:
        return []
    tensor = ir.convenience.get_const_tensor(value)
    numbers = context.get_symbolic_value(value) if tensor is None else tensor.numpy().ravel().tolist()
    return numbers if numbers and all(isinstance(x, int) for x in numbers) else None


def _certain(context: ShapeInferenceContext, node: ir.Node, position: int) -> Sizes:
    """What was inferred for an output, less the guesses."""
    found, given = _sizes(node.outputs[position]), [*node.inputs, *[None] * 5]
    if found is None or node.domain:
        return found
    source, unknown = _sizes(given[0]) or [], [None] * len(found)

    def varies(value: ir.Value | None) -> bool:
        return value is not None and ir.convenience.get_const_tensor(value) is None

    match node.op_type:
        case "Slice":
            axes, steps = (_integers(context, value) for value in given[3:5])
            if axes is None or steps is None:
                return unknown
            cut = {axis % len(found) for axis in axes or range(len(found))}
            # The ends may lie beyond a symbolic size.
            sure = [None if isinstance(x, int) and not isinstance(y, int) else x for x, y in zip(found, source)]
            return [sure[axis] if axis in cut else size for axis, size in enumerate(source)]
        case "Split" if varies(given[1]):
            found[node.attributes.get_int("axis", 0)] = None
        case "Squeeze":  # with no axes, it drops a symbolic size that turns out to be 1
            named = given[1] is not None or "axes" in node.attributes
            return None if varies(given[1]) or not (named or all(isinstance(x, int) for x in source)) else found
        case "Resize" if node.attributes.get_string("keep_aspect_ratio_policy", "stretch") != "stretch":
            return unknown
        case "If":
            return _common(*(_sizes(branch.as_graph().outputs[position]) for branch in node.attributes.values()))
        case "Loop":  # it may stop early, even before its first turn
            carried = position + 2 < len(node.inputs)
            return _common(found, _sizes(given[position + 2])) if carried else [None, *found[1:]]
    return None if node.op_type in _MISJUDGED else found


def _merged(context: ShapeInferenceContext, found: Sizes, declared: Sizes) -> ir.Shape | None:
    """What the model declares only fills gaps, since it goes stale when somebody edits the model's inputs."""
    if found is None:
        return None if declared is None else ir.Shape(declared)

    def choose(size: Any, other: Any) -> Any:
        if isinstance(size, int) or _is_named(context, size):
            return size
        return other if isinstance(other, int) or (other is not None and other.value) else size

    others = declared if declared and len(declared) == len(found) else [None] * len(found)
    return ir.Shape(map(choose, found, others))


def _is_named(context: ShapeInferenceContext, size: ir.SymbolicDim | None) -> bool:
    """Whether it follows from the model's own symbolic dimensions."""
    try:
        symbols = size.free_symbols() if size is not None else frozenset()
    except ValueError:  # a declared name need not be an expression
        return True
    return bool(symbols) and not any(map(context.is_generated_symbol, symbols))


class _Review:
    """Takes from a node its declared shapes and, unless it has subgraphs, the running of its rule."""

    def __init__(self, model: ir.Model, node: ir.Node, faults: Faults) -> None:
        self._node, self._domain, self._faults = node, node.domain, faults
        self._declared, self._rule = list(map(_sizes, node.outputs)), None
        for value in node.outputs:
            value.shape = None
        if not any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values()):
            self._rule = registry.get(node.domain, node.op_type, model.opset_imports.get(node.domain, 1))
            node.domain = _DOMAIN if self._rule else node.domain
        elif node.op_type == "Loop" and len(node.inputs) > 1 and node.inputs[1] is None:
            node.replace_input_with(1, ir.Value(name=""))  # the condition is optional, but the rule needs one

    def __call__(self, context: ShapeInferenceContext) -> None:
        node = self._node
        node.domain = self._domain
        try:
            if self._rule:
                self._rule(context, node)
            found = [_certain(context, node, position) for position in range(len(node.outputs))]
        except Exception as error:  # a rule may raise anything on a node that it does not expect
            self._faults[shapes.label(node)] = f"node {shapes.label(node)!r}: {shapes.first_line(error)}"
            found = [None] * len(node.outputs)
        for value, sizes, declared in zip(node.outputs, found, self._declared):
            value.shape = _merged(context, sizes, declared)
            context.name_anonymous_dims(value)


@registry.register(_DOMAIN, "Review")
def _review(context: ShapeInferenceContext, node: ir.Node) -> None:
    node.meta["review"](context)


def _infer(model: ir.Model) -> Faults:
    """Fill in its shapes."""
    faults: Faults = {}
    nodes = list(model.graph.all_nodes())
    registry.collect()
    for node in nodes:
        review = ir.Node(_DOMAIN, "Review", [], num_outputs=0)
        review.meta["review"] = _Review(model, node, faults)
        node.append(review)
    try:
        infer_symbolic_shapes(model, warn_on_missing=False, adopt_declared_symbols=False)
    except (ShapeInferenceError, OpUsageError) as error:  # from control flow or a function
        raise ValueError(f"the model's shapes do not work out: {shapes.first_line(error)}") from None
    return faults


def _forget_doubts(model: ir.Model) -> None:
    """Take out what only looks like knowledge: -1 as a size, and the defaults of inputs."""
    for value in shapes.values(model):
        for axis, size in enumerate(value.shape or ()):
            if isinstance(size, int) and size < 0:
                shapes.resize(value, axis, None)
    if model.ir_version >= 4:  # before that, every weight had to be listed as an input
        for value in model.graph.inputs:
            if value.is_initializer():
                model.graph.initializers.pop(value.name or "").const_value = None


def _carried(model: ir.Model) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Each variable that a loop carries: as it enters the body, and as it leaves."""
    for node in model.graph.all_nodes():
        if (node.domain, node.op_type) == ("", "Loop") and (body := node.attributes.get_graph("body")) is not None:
            yield from zip(body.inputs[2:], body.outputs[1:])


def _widen(declared: ir.Model, found: ir.Model) -> bool:
    """Inference sees only a loop's first turn. Declare unknown each size that a turn may change, if there is any."""
    changed = False
    for (variable, _), (before, after) in zip(_carried(declared), _carried(found)):
        sizes, next_sizes = list(before.shape or ()), dict(enumerate(after.shape or ()))
        steady = [size if isinstance(size, int) and size == next_sizes.get(i) else None for i, size in enumerate(sizes)]
        if any(isinstance(size, int) and kept is None for size, kept in zip(sizes, steady)):
            variable.shape, changed = ir.Shape(steady), True
    return changed


def inferred(model: ir.Model) -> tuple[ir.Model, Faults]:
    """A copy with its shapes filled in, and the faults that left some unknown."""
    declared = model.clone()
    _forget_doubts(declared)
    while True:
        copy = declared.clone()
        faults = _infer(copy)
        if not _widen(declared, copy):
            return copy, faults
