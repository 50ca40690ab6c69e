"""Read a product node: its M, N and K, the axes of its inputs that run along them, and what cannot be cut."""

import math
from collections.abc import Container
from itertools import zip_longest

import onnx_ir as ir

from oddmul.onnx import weights
from oddmul.onnx.weights import Link

# For each operator, the positions of its two operands, and of the scales and zero points of each.
_INPUTS = {
    "MatMul": (0, 1, (), ()),
    "Gemm": (0, 1, (), ()),
    "MatMulInteger": (0, 1, (2,), (3,)),
    "QLinearMatMul": (0, 3, (1, 2), (4, 5)),
}
BIAS = 2
_BYTES = ir.DataType.INT8, ir.DataType.UINT8

Size = int | str  # a string is a symbolic dimension's name, or "?"
Shape = tuple[Size, ...] | None  # None if even the rank is unknown


def is_product(node: ir.Node) -> bool:
    return node.domain == "" and node.op_type in _INPUTS


def _links(letters: str, shape: Shape) -> dict[str, Link]:
    """`letters` name the last axes. They are counted from the front where the rank is known."""
    rank = len(shape or ())
    return {letter: Link(rank - len(letters) + i) for i, letter in enumerate(letters) if letter in "mnk"}


def _members(batch: list[Size]) -> int:
    """At least this many matrices are in a batch."""
    return math.prod(size for size in batch if isinstance(size, int) and size)


class Product:
    """What a node computes, from a model whose shapes are known. It holds no part of that model.

    Attributes:
        sizes: M, N and K, by their letters.
        inputs, output: For each input, and for the output, the axes that run along M, N and K.
        whole: The letters that cannot be cut, with the reason.
        grains: For each letter, a number at whose multiples it is best cut.
        loose: The letters along which it is unknown whether the bias is broadcast.
        itemsizes: The bytes, over the whole batch, of one element of each operand and of the result.
    """

    def __init__(self, node: ir.Node, opset: int, symbols: Container[str]) -> None:
        self.op_type, (left, right, *parameters) = node.op_type, _INPUTS[node.op_type]
        needed = range(8) if self.op_type == "QLinearMatMul" else (left, right)
        if len(node.outputs) != 1 or any(i >= len(node.inputs) or node.inputs[i] is None for i in needed):
            raise ValueError("it lacks an input or its output, so the model is not valid")
        self.shapes = [() if x is None else _shape(x, symbols) for x in node.inputs]
        self.dtypes = [None if x is None else x.dtype for x in node.inputs]
        self.inputs: list[dict[str, Link]] = [{} for _ in node.inputs]
        self.whole: dict[str, str] = {}
        self.loose = ""
        self._read_operands(node, opset, left, right)
        for letters, positions in zip(("m_", "n"), parameters):
            for position in positions:
                if position < len(node.inputs):
                    self._read_parameter(position, letters)
        if self.op_type == "Gemm":
            self._read_gemm(node)
        if self.op_type == "QLinearMatMul":
            self._read_requantization()
        # MatMulInteger came with opset 10, and needs nothing from 11 but negative axes.
        if opset < (10 if self.op_type == "MatMulInteger" and None not in self.shapes else 11):
            self._forbid("mnk", f"the model's opset is {opset}; raise it to 11 or later with onnx.version_converter")
        self.grains = dict.fromkeys("mnk", 1)
        for position in left, right:
            if (value := node.inputs[position]) is not None and weights.shape_of(value) is not None:
                for letter, link in self.inputs[position].items():
                    self.grains[letter] = math.lcm(self.grains[letter], weights.grain(value, link.axis))
        # On x86 without VNNI, onnxruntime adds such terms in saturating pairs. Even cuts keep the pairs together.
        if (self.dtypes[left], self.dtypes[right]) == (ir.DataType.UINT8, ir.DataType.INT8):
            self.grains["k"] = math.lcm(self.grains["k"], 2)

    def _forbid(self, letters: str, reason: str) -> None:
        self.whole = dict.fromkeys(letters, reason) | self.whole

    def _read_operands(self, node: ir.Node, opset: int, left: int, right: int) -> None:
        a, b = self.shapes[left], self.shapes[right]
        if () in (a, b):
            raise ValueError("an operand is a scalar, so the model is not valid")
        if self.op_type == "Gemm":  # from opset 29, its first operand may have any rank
            a, b = a or (("?", "?") if opset < 29 else None), b or ("?", "?")
        turned_a, turned_b = (self.op_type == "Gemm" and node.attributes.get_int(x, 0) for x in ("transA", "transB"))
        first = "k" if a is None or len(a) == 1 else "km" if turned_a else "mk"
        second = "k" if b is None or len(b) == 1 else "nk" if turned_b else "kn"
        if b is None or (a is None and turned_a):
            self._forbid("mnk", "the rank of an operand is unknown; declare it in the model's value_info")
        self.inputs[left], self.inputs[right] = _links(first, a), _links(second, b)
        from_a, from_b = (
            {letter: shape[link.axis] for letter, link in links.items()} if shape else dict.fromkeys("mnk", "?")
            for shape, links in ((a, self.inputs[left]), (b, self.inputs[right]))
        )
        depths = sorted({from_a["k"], from_b["k"]}, key=lambda size: (isinstance(size, str), size == "?", str(size)))
        if len(depths) == 2 and isinstance(depths[1], int):
            raise ValueError(f"its operands have shapes {a} and {b}, which do not agree in K")
        self.sizes: dict[str, Size] = {"m": from_a.get("m", 1), "n": from_b.get("n", 1), "k": depths[0]}

        batches = [list((shape or ())[:-2]) for shape in (a, b)]
        pairs = zip_longest(*map(reversed, batches), fillvalue=1)
        self.batch = [x if y == 1 or (isinstance(x, int) and x != 1) else y for x, y in pairs][::-1]
        self.letters = (first + second).replace("k", "")  # those that the result has
        self.output = _links(self.letters, (*self.batch, *self.letters) if a and b else None)
        dtype = self.dtypes[left] or self.dtypes[right] or ir.DataType.FLOAT
        result = 4 if self.op_type == "MatMulInteger" else dtype.itemsize
        self.itemsizes = tuple(
            size * _members(batch)
            for size, batch in zip((dtype.itemsize, dtype.itemsize, result), (*batches, self.batch))
        )

    def _read_parameter(self, position: int, letters: str) -> None:
        """A scale or zero point: one for all, or one for each row of A or each column of B."""
        shape, letter = self.shapes[position], letters[0]
        if shape == ():
            return
        link = _links(letters[: len(shape or letters)], shape)[letter]
        size = "?" if shape is None else shape[link.axis]
        if isinstance(size, str):
            self._forbid(letter, "the shape of a scale or zero point is unknown; declare it in the model's value_info")
        elif size != 1 and size != self.sizes[letter] and isinstance(self.sizes[letter], int):
            self._forbid("mnk", f"a scale or zero point has shape {shape}, which does not match {letter.upper()}")
        elif size != 1:
            self.inputs[position] = {letter: link}

    def _read_gemm(self, node: ir.Node) -> None:
        factors = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
        if any(x and x.is_integer() for x in self.dtypes) and any(factor % 1 for factor in factors):
            self._forbid("k", "it scales integers by a fraction, so partial sums would round differently")
        if (shape := self.shapes[BIAS] if len(self.shapes) > BIAS else ()) == ():
            return
        sizes = dict(zip(self.letters[::-1], (shape or ("?", "?"))[::-1]))
        self.loose = "".join(letter for letter, size in sizes.items() if isinstance(size, str))
        links = _links(self.letters, None if self.loose else shape)
        self.inputs[BIAS] = {letter: links[letter] for letter, size in sizes.items() if size != 1}
        for letter in self.inputs[BIAS].keys() - set(self.loose):
            if isinstance(self.sizes[letter], int) and sizes[letter] != self.sizes[letter]:
                raise ValueError(f"its bias has shape {shape}, which does not match {letter.upper()}")

    def _read_requantization(self) -> None:
        if any(self.dtypes[i] not in (*_BYTES, None) for i in (0, 3, 7)):
            self._forbid("mnk", "ONNX cannot split or join tensors of 8-bit floats")
        if not (self.is_single(6) and self.is_single(7)):
            self._forbid("mnk", "its result is not known to have one scale and one zero point")
        for scale in (self.shapes[i] for i in (1, 4) if not self.is_single(i)):
            if scale is None or (len(scale) > 1 and self.letters != "mn"):
                self._forbid("k", "it is not known how the scale of an operand lines up with the result")

    def is_single(self, position: int) -> bool:
        shape = self.shapes[position]
        return shape is not None and all(size == 1 for size in shape)


def _shape(value: ir.Value, symbols: Container[str]) -> Shape:
    if (shape := weights.shape_of(value)) is not None or value.shape is None:
        return shape
    return tuple(size if isinstance(size, int) else str(size) if str(size) in symbols else "?" for size in value.shape)
