"""Kernels that pack, unpack, count, transpose and combine bits. The functions mirror those of `cpu.packing`."""

import torch
import triton
import triton.language as tl

from oddmul.gpu.elementary import popcount
from oddmul.gpu.launch import blocks, launch, power_of_two
from oddmul.packed import Packed

_TILE = 4096  # elements that one program takes


@triton.jit
def to_bytes(ones: tl.tensor) -> tl.tensor:
    """Rows of truth values as bytes, lowest bit first."""
    octets = tl.reshape(ones.to(tl.int32), (ones.shape[0], ones.shape[1] // 8, 8))
    return tl.sum(octets << tl.arange(0, 8)[None, None, :], 2).to(tl.uint8)


@triton.jit
def _corner(
    tile: tl.tensor, lines: tl.tensor, length: tl.tensor, height: tl.constexpr, width: tl.constexpr
) -> tl.tuple:
    """A tile's matrix of the batch, and where it starts there."""
    down, across = (lines - 1) // height + 1, (length - 1) // width + 1
    member, row, column = tile // across // down, tile // across % down, tile % across
    return member.to(tl.int64), row.to(tl.int64) * height, column.to(tl.int64) * width


def _tiles(lines: int, length: int, most: int = 1024) -> tuple[int, dict]:
    width = power_of_two(length, 16, most)
    return blocks(lines, _TILE // width) * blocks(length, width), {"height": _TILE // width, "width": width}


@triton.jit(do_not_specialize=["lines"])
def _pack(
    values: tl.tensor,
    steps: tl.tuple,
    out: tl.tensor,
    refused: tl.tensor,
    lines: tl.tensor,
    bits: tl.tensor,
    rule: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    member, top, left = _corner(tl.program_id(0), lines, bits, height, width)
    i, j = top + tl.arange(0, height)[:, None], left + tl.arange(0, width)[None, :]
    inside = (i < lines) & (j < bits)
    x = tl.load(values + member * steps[0] + i * steps[1] + j * steps[2], inside)
    if x.dtype.is_floating() and x.dtype != tl.float64:
        x = x.to(tl.float32)
    if rule == "truths":
        ones = x != 0
    else:
        ones = x >= 0 if rule == "signs" else x == 1
        if rule == "signs":
            bad = x != x
        elif rule == "bits":
            bad = (x != 1) & (x != 0)
        elif x.dtype.is_int_unsigned():
            bad = x != 1
        else:
            bad = (x != 1) & (x != -1)
        tl.atomic_or(refused, 1, tl.max((bad & inside).to(tl.int32)) != 0, sem="relaxed")
    size, byte = (bits - 1) // 8 + 1, left // 8 + tl.arange(0, width // 8)[None, :]
    tl.store(out + (member * lines + i) * size + byte, to_bytes(ones & inside), (i < lines) & (byte < size))


def pack_rows(values: torch.Tensor, rule: str) -> torch.Tensor | None:
    """A batch of matrices as contiguous bytes, or None if a value breaks the rule."""
    members, lines, bits = values.shape
    out = torch.empty((members, lines, blocks(bits, 8)), dtype=torch.uint8, device=values.device)
    refused = torch.zeros(1, dtype=torch.int32, device=values.device)
    if values.dtype == torch.bool:
        values, rule = values.view(torch.uint8), "truths"
    count, tile = _tiles(lines, bits, most=1024 if values.stride(2) == 1 else 128)
    launch(_pack, members * count, values, values.stride(), out, refused, lines, bits, rule=rule, **tile)
    return None if rule != "truths" and refused.item() else out


def pack(values: torch.Tensor, rule: str) -> Packed | None:
    if len(values) > 1 and (values.stride(0) == 1 != values.stride(1) or values.shape[1] == 1):
        result = pack(values.T, rule)
        return result and result.T
    words = pack_rows(values[None], rule)
    return None if words is None else Packed(words[0], values.shape[1])


def _lines(bits: Packed) -> tuple[tuple, tuple]:
    """What a kernel needs to find the bytes of each line: at run time, and at compile time."""
    return (bits.words, *bits.words.stride()), (bits.big, bits.flipped, bits.transposed)


@triton.jit
def _at(lines: tl.tuple, big: tl.constexpr, line: tl.tensor, byte: tl.tensor) -> tl.tensor:
    size: tl.constexpr = lines[0].dtype.element_ty.primitive_bitwidth // 8
    if size == 1:
        return lines[0] + line * lines[1] + byte * lines[2]
    else:
        word = lines[0] + line * lines[1] + byte // size * lines[2]
        return word.to(tl.pointer_type(tl.uint8)) + (size - 1 - byte % size if big else byte % size)


@triton.jit
def _reordered(x: tl.tensor, big: tl.constexpr) -> tl.tensor:
    if big:
        x = (x >> 4) | (x << 4)
        x = ((x >> 2) & 0x33) | ((x & 0x33) << 2)
        x = ((x >> 1) & 0x55) | ((x & 0x55) << 1)
    return x


@triton.jit
def _real(byte: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """The bits of these bytes that are not padding."""
    return ((1 << tl.minimum(tl.maximum(bits - 8 * byte, 0), 8).to(tl.int32)) - 1).to(tl.uint8)


@triton.jit
def _load(lines: tl.tuple, form: tl.constexpr, line: tl.tensor, byte: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Bytes of lines with their lowest bit first, and rubbish in the padding."""
    x = tl.load(_at(lines, form[0], line, byte), inside, 0)
    return _reordered(x ^ 0x80 if form[1] else x, form[0])


@triton.jit
def _tile(
    lines: tl.tuple, form: tl.constexpr, top: tl.tensor, left: tl.tensor, shape: tl.tuple, like: tl.tensor
) -> tl.tensor:
    """Bytes of the rows of a matrix, from row `top` and byte `left` on, whichever way it lies."""
    height: tl.constexpr = like.shape[0]
    width: tl.constexpr = like.shape[1]
    byte = left + tl.arange(0, width)[None, :]
    if form[2]:
        group, x = top // 8 + tl.arange(0, height // 8)[:, None], tl.zeros((height // 8, width), tl.uint64)
        for k in tl.static_range(8):  # gather squares of 8 × 8 bits, to turn each in a word
            inside = (8 * byte + k < shape[1]) & (8 * group < shape[0])
            x |= _load(lines, form, 8 * byte + k, group, inside).to(tl.uint64) << 8 * k
        for level in tl.static_range(3):
            swapped = (x ^ (x >> (7 << level))) & (0x00AA00AA00AA00AA, 0x0000CCCC0000CCCC, 0xF0F0F0F0)[level]
            x ^= swapped ^ (swapped << (7 << level))
        rows = x[:, None, :] >> (8 * tl.arange(0, 8)).to(tl.uint64)[None, :, None]
        return tl.reshape(rows.to(tl.uint8), (height, width))
    else:
        row = top + tl.arange(0, height)[:, None]
        return _load(lines, form, row, byte, (row < shape[0]) & (byte < shape[2]))


@triton.jit(do_not_specialize=["rows", "bits"])
def _combine(
    out: tl.tuple,
    x: tl.tuple,
    y: tl.tuple,
    rows: tl.tensor,
    bits: tl.tensor,
    size: tl.tensor,
    operation: tl.constexpr,
    out_form: tl.constexpr,
    x_form: tl.constexpr,
    y_form: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    _, top, left = _corner(tl.program_id(0), rows, size, height, width)
    row, byte = top + tl.arange(0, height)[:, None], left + tl.arange(0, width)[None, :]
    inside = (row < rows) & (byte < size)
    result = _tile(x, x_form, top, left, (rows, bits, size), inside)
    if operation == "not":
        result ^= 0xFF
    elif operation != "copy":
        other = _tile(y, y_form, top, left, (rows, bits, size), inside)
        result = result & other if operation == "and" else result | other if operation == "or" else result ^ other
    if 8 * (left + width) > bits:  # padding stays as it was
        old = _load(out, out_form, row, byte, inside)
        result = old ^ ((old ^ result) & _real(byte, bits))
        tl.debug_barrier()
    result = _reordered(result, out_form[0])
    tl.store(_at(out, out_form[0], row, byte), result ^ 0x80 if out_form[1] else result, inside)


def combine(operation: str, out: Packed, *sources: Packed) -> Packed:
    if out.transposed:
        return combine(operation, out.T, *(source.T for source in sources)).T
    places, forms = zip(*map(_lines, (out, sources[0], sources[-1])))
    (rows, bits), turning = out.shape, any(source.transposed for source in sources)
    count, tile = _tiles(rows, blocks(bits, 8), most=16 if turning else 256)
    constants = dict(zip(("out_form", "x_form", "y_form"), forms), operation=operation, **tile)
    launch(_combine, count, *places, rows, bits, blocks(bits, 8), **constants)
    return out


def copy(out: Packed, source: Packed) -> Packed:
    return combine("copy", out, source)


def by_rows(bits: Packed) -> Packed:
    return copy(Packed.empty(*bits.shape, bits.device), bits) if bits.transposed else bits


@triton.jit(do_not_specialize=["rows"])
def _unpack(
    lines: tl.tuple,
    out: tl.tensor,
    rows: tl.tensor,
    bits: tl.tensor,
    form: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    _, top, left = _corner(tl.program_id(0), rows, bits, height, width)
    i, j = top + tl.arange(0, height)[:, None], left + tl.arange(0, width)[None, :]
    byte = left // 8 + tl.arange(0, width // 8)[None, :]
    octets = _load(lines, form, i, byte, (i < rows) & (8 * byte < bits))
    ones = (octets[:, :, None] >> tl.arange(0, 8).to(tl.uint8)[None, None, :]) & 1
    tl.store(out + i * bits + j, tl.reshape(ones, (height, width)), (i < rows) & (j < bits))


def unpack(bits: Packed) -> torch.Tensor:
    (lines, form), out = _lines(by_rows(bits)), torch.empty(bits.shape, dtype=torch.uint8, device=bits.device)
    count, tile = _tiles(*bits.shape)
    launch(_unpack, count, lines, out, *bits.shape, form=form, **tile)
    return out


@triton.jit(do_not_specialize=["rows", "bits"])
def _count(
    lines: tl.tuple,
    out: tl.tensor,
    rows: tl.tensor,
    bits: tl.tensor,
    size: tl.tensor,
    form: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    _, top, left = _corner(tl.program_id(0), rows, size, height, width)
    row, byte = top + tl.arange(0, height), left + tl.arange(0, width)[None, :]
    octets = _load(lines, form, row[:, None], byte, (row[:, None] < rows) & (byte < size)) & _real(byte, bits)
    counts = tl.sum(popcount(octets.to(tl.uint32)).to(tl.int32), 1)
    tl.store(out + row * ((size - 1) // width + 1) + left // width, counts, row < rows)


def line_counts(bits: Packed, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    """The ones in each line."""
    (lines, form), rows, size = _lines(bits), len(bits.words), blocks(bits.bits, 8)
    count, tile = _tiles(rows, size)
    parts = torch.empty((rows, blocks(size, tile["width"])), dtype=torch.int32, device=bits.device)
    launch(_count, count, lines, parts, rows, bits.bits, size, form=form, **tile)
    return parts[:, 0].to(dtype) if parts.shape[1] == 1 else parts.sum(1, dtype=dtype)


def count_ones(bits: Packed) -> int:
    return int(line_counts(bits, torch.int64).sum())
