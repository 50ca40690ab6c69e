"""Read models, with one clear line for what is wrong with them, and write them whole or not at all."""

import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from oddmul.onnx import weights
from oddmul.onnx.shapes import first_line

INLINE_BYTES = 2**31 - 2**27  # a protobuf ends at 2 GiB, and the graph needs some of that
_SMALL_BYTES = 1024
_PAGE = 4096  # runtimes can map weights that start on a page

Slot = tuple[ir.TensorProtocol, Callable[[ir.TensorProtocol], None]]


def _graphs(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.GraphProto]:
    if isinstance(graph, onnx.GraphProto):
        yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield from _graphs(inner)


def _roots(model: ir.Model) -> list[ir.Graph]:
    return [model.graph, *(function.graph for function in model.functions.values())]


def _slots(model: ir.Model) -> Iterator[Slot]:
    """Every stored tensor, with a function that puts another in its place."""
    for root in _roots(model):
        for graph in root, *root.subgraphs():
            for value in graph.initializers.values():
                if value.const_value is not None:
                    yield value.const_value, partial(setattr, value, "const_value")
        for node in root.all_nodes():
            for name, attribute in node.attributes.items():
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    yield attribute.as_tensor(), partial(_set_attribute, node, name)


def _set_attribute(node: ir.Node, name: str, tensor: ir.TensorProtocol) -> None:
    node.attributes[name] = ir.AttrTensor(name, tensor)


def external(model: ir.Model) -> list[ir.ExternalTensor]:
    return [tensor for tensor, _ in _slots(model) if isinstance(tensor, ir.ExternalTensor)]


def _put_in_order(root: ir.Graph) -> None:
    root.sort()
    outputs = (value for graph in (root, *root.subgraphs()) for value in graph.outputs)
    for value in *outputs, *(value for node in root.all_nodes() for value in node.inputs):
        if value and not (value.producer() or value.is_graph_input() or value.is_initializer()):
            raise ValueError(f"nothing in it gives the value {value.name!r}")


def from_proto(proto: onnx.ModelProto, name: str, folder: Path) -> ir.Model:
    """The model keeps parts of `proto`, and may change them. External data is looked for only within `folder`."""
    if not (proto.HasField("graph") and proto.ir_version > 0 and proto.opset_import):
        raise ValueError(f"{name} is not a whole ONNX model: it lacks a graph, an IR version or an opset")
    graphs = (graph for root in (proto.graph, *proto.functions) for graph in _graphs(root))
    if proto.training_info or any(graph.sparse_initializer for graph in graphs):
        raise ValueError(f"{name} has sparse initializers or training information, which tiling would lose")
    try:
        model = ir.from_proto(proto)
        for root in _roots(model):
            _put_in_order(root)
        for tensor, _ in _slots(model):
            if tensor.dtype == ir.DataType.UNDEFINED or isinstance(getattr(tensor, "location", ""), bytes):
                raise ValueError(f"the tensor {tensor.name!r} has no type, or no readable location")
    except (ir.serde.SerdeError, ValueError) as error:
        raise ValueError(f"{name} is not a valid ONNX model: {first_line(error)}") from None
    for tensor in external(model):
        tensor.base_dir = folder.absolute()
    return model


def load(path: Path) -> ir.Model:
    """External data is checked, but stays on disk."""
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        raise ValueError(f"{path} is not an ONNX model, or is cut short") from None
    model = from_proto(proto, str(path), path.parent)
    for tensor in external(model):
        if not os.path.isfile(tensor.path):
            raise FileNotFoundError(f"{path} keeps weights in {str(tensor.location)!r}, which is not beside it")
        if os.path.getsize(tensor.path) < (tensor.offset or 0) + tensor.nbytes:
            raise ValueError(f"{str(tensor.location)!r} is cut short: it ends before the end of {tensor.name!r}")
        weights.raw_bytes(tensor)  # refuses data outside the model's folder
    return model


def data_path(target: Path) -> Path:
    return target.with_name(f"{target.name}.data")


def check_target(target: Path, source: Path, model: ir.Model) -> None:
    if not target.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {target.parent} to write {target.name} in")
    inputs = {source, *(Path(tensor.path) for tensor in external(model))}
    for path in [target] if target.is_dir() else [target, data_path(target)]:
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is not a plain file; choose another name for the output")
        if path.exists() and any(map(path.samefile, inputs)):
            raise ValueError(f"{path} is part of the input; choose another name for the output")


def _outside(model: ir.Model) -> list[Slot]:
    """What was external stays so. Other weights join it only if the model would not fit in one file."""
    outside: list[Slot] = []
    inside: list[Slot] = []
    for slot in _slots(model):
        origin = slot[0].whole if isinstance(slot[0], weights.Piece) else slot[0]
        if isinstance(origin, ir.ExternalTensor):
            outside.append(slot)
        # Runtimes read shapes and the sizes of splits, which are int64, before they open external data.
        elif origin.dtype not in (ir.DataType.STRING, ir.DataType.INT64) and slot[0].nbytes >= _SMALL_BYTES:
            inside.append(slot)
    return outside + inside if sum(tensor.nbytes for tensor, _ in inside) > INLINE_BYTES else outside


def to_proto(model: ir.Model) -> onnx.ModelProto:
    try:
        return ir.to_proto(model)
    except ir.serde.SerdeError as error:
        raise ValueError(f"the model holds a damaged tensor: {first_line(error)}") from None


def save(model: ir.Model, target: Path) -> None:
    try:
        _save(model, target)
    except OSError as error:  # it would name no file, or a temporary one
        raise OSError(error.errno, error.strerror or str(error), str(target)) from error


def _save(model: ir.Model, target: Path) -> None:
    data, outside = data_path(target), _outside(model)
    with tempfile.TemporaryDirectory(prefix=".oddmul-", dir=target.parent) as folder:
        if outside:
            tensors = [tensor for tensor, _ in outside]
            moved = ir.external_data.convert_tensors_to_external(tensors, folder, data.name, alignment=_PAGE)
            for (_, put), tensor in zip(outside, moved):
                put(tensor)
        Path(folder, target.name).write_bytes(to_proto(model).SerializeToString())
        for path in Path(folder).iterdir():  # or a power cut could leave the names without the contents
            with path.open("r+b") as file:
                os.fsync(file)
        if outside:
            target.unlink(missing_ok=True)  # an earlier model must never be found beside these weights
            Path(folder, data.name).replace(data)
        Path(folder, target.name).replace(target)
