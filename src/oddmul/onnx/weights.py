"""Constant operands: recognising them behind the operators that commute with cutting, and cutting their bytes."""

import math
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

import numpy as np
import onnx_ir as ir

_QUANTIZERS = ("DequantizeLinear", "QuantizeLinear")
_TRANSPARENT = ("Cast", "Identity", "Transpose", *_QUANTIZERS)
_BUFFER_BYTES = 1 << 20


class Link(NamedTuple):
    """The axis of an input that runs along some dimension, with one element for each `block` of that dimension."""

    axis: int
    block: int = 1


def stored(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor that `value` always holds. An initializer that is also an input is only a default."""
    if value.is_initializer():
        return None if value.is_graph_input() else value.const_value
    node = value.producer()
    return ir.convenience.get_const_tensor(value) if node and (node.domain, node.op_type) == ("", "Constant") else None


def shape_of(value: ir.Value) -> tuple[int, ...] | None:
    """The shape of a weight, or None if `value` cannot be cut ahead of time."""
    if (tensor := stored(value)) is not None:
        return None if tensor.dtype == ir.DataType.STRING else tuple(tensor.shape.numpy())
    node = value.producer()
    if node is None or node.domain or node.op_type not in _TRANSPARENT:
        return None
    shapes = [shape for x in node.inputs if x is not None and (shape := shape_of(x)) is not None]
    if not shapes or len(shapes) < sum(x is not None for x in node.inputs):
        return None
    return tuple(shapes[0][axis] for axis in _order(node, len(shapes[0])))


def _order(node: ir.Node, rank: int) -> list[int]:
    """The axis of the first input from which each axis of the output comes."""
    if node.op_type != "Transpose":
        return list(range(rank))
    order = list(node.attributes.get_ints("perm", range(rank - 1, -1, -1)))
    if sorted(order) != list(range(rank)):
        raise ValueError(f"a weight of rank {rank} is transposed by {order}, so the model is not valid")
    return order


def sources(node: ir.Node) -> list[dict[int, Link]]:
    """For each input of a node that computes a weight, how it follows the axes of that weight."""
    first, *others = (() if x is None else shape_of(x) or () for x in node.inputs)
    links = [dict(enumerate(map(Link, _order(node, len(first)))))]
    for shape in others:  # a scale, then a zero point: for each block, for each index of one axis, or for all
        axis, block = node.attributes.get_int("axis", 1) % len(first), node.attributes.get_int("block_size", 0)
        if block and shape:
            links.append({**links[0], axis: Link(axis, block)})
        else:
            links.append({axis: Link(0)} if math.prod(shape) > 1 else {})
    return links


def grain(value: ir.Value, axis: int) -> int:
    """Cuts of a weight at multiples of this keep its quantization blocks, and its bytes, whole."""
    if (tensor := stored(value)) is not None:
        return 8 // math.gcd(8, tensor.dtype.bitwidth) if axis == len(tensor.shape) - 1 else 1
    node = value.producer()
    assert node is not None
    along = [(x, links[axis]) for x, links in zip(node.inputs, sources(node)) if x is not None and axis in links]
    # Scales and zero points are small, so it does no harm to cut inside their bytes.
    return math.lcm(grain(along[0][0], along[0][1].axis), *(link.block for _, link in along))


def raw_bytes(tensor: ir.TensorProtocol) -> np.ndarray:
    """External data is mapped, not read. It stays mapped only while the array lives, since a map holds a file open."""
    if not isinstance(tensor, ir.ExternalTensor):
        return np.frombuffer(tensor.tobytes(), np.uint8)
    place = tensor.location, tensor.offset, tensor.nbytes
    shape = ir.Shape([tensor.nbytes])
    return ir.ExternalTensor(*place, ir.DataType.UINT8, shape=shape, name="", base_dir=tensor.base_dir).numpy()


def contents(tensor: ir.TensorProtocol, packed: bool) -> np.ndarray:
    """Its bytes or, for a type narrower than a byte, its elements."""
    octets = raw_bytes(tensor)
    return octets if packed else ir.PackedTensor(octets, tensor.dtype, shape=tensor.shape.numpy()).numpy()


class Piece(ir.LazyTensor):
    """A block of a stored tensor. It holds no data, and is written through a small buffer however large it is.

    `read` is `contents`, and may remember them for the next piece.
    """

    def __init__(self, whole: ir.TensorProtocol, block: tuple[slice, ...], read: Callable[..., np.ndarray]) -> None:
        shape = ir.Shape([part.stop - part.start for part in block])
        super().__init__(lambda: ir.Tensor(whole.numpy()[block], whole.dtype), whole.dtype, shape)
        self.whole, self._block, self._read = whole, block, read

    def _octets(self) -> np.ndarray:
        (*outer, last), (*lengths, length) = self._block, self.whole.shape.numpy()
        start, stop, row = (count * self.dtype.bitwidth for count in (last.start, last.stop, length))
        if start % 8 or stop % 8 or row % 8:  # narrow elements, cut within a byte, must be unpacked and packed again
            return raw_bytes(ir.Tensor(self._read(self.whole, False)[self._block], self.dtype))
        return self._read(self.whole, True).reshape(*lengths, row // 8)[*outer, start // 8 : stop // 8]

    def tobytes(self) -> bytes:
        return self._octets().tobytes()

    def tofile(self, file: IO[bytes]) -> None:
        file.writelines(_runs(self._octets()))


def _runs(octets: np.ndarray) -> Iterator[bytes]:
    """The bytes of an array in order, about a buffer at a time."""
    rows = _BUFFER_BYTES * len(octets) // max(octets.size, 1)
    if rows:
        yield from (octets[start : start + rows].tobytes() for start in range(0, len(octets), rows))
    else:
        for row in octets:
            yield from _runs(row)
