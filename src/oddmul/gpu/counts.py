"""The one bit product. Tensor cores count the places where both rows have a one, and an epilogue does the rest.

Bits become int8 on chip, as eight planes that each hold one place of every byte. That takes K in another order, which a
count cannot tell, and needs no shuffling between threads.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from oddmul.gpu import packing
from oddmul.gpu.elementary import INTERPRETED, divide
from oddmul.gpu.launch import blocks, launch
from oddmul.gpu.packing import to_bytes
from oddmul.packed import Packed

STEP = tl.constexpr(32)  # bytes of a row at a time: a plane is as deep as one int8 matrix instruction
MOST_BITS = 2**29  # so that four times a count fits in int32
_ALIGN = 128  # bits; rows of whole 16-byte vectors load in the background
_BAND = tl.constexpr(8)  # rows of tiles that run together, and so share the right operand in cache


@triton.jit
def _plane(octets: tl.tensor, place: tl.constexpr) -> tl.tensor:
    if not INTERPRETED and is_cuda():  # four bytes at once; left to the compiler, the loop is four times as long
        code: tl.constexpr = "{ .reg .b32 t; shr.u32 t, $1, " + f"{place}" + "; and.b32 $0, t, 0x01010101; }"
        return tl.inline_asm_elementwise(code, "=r,r", [octets], tl.int8, is_pure=True, pack=4)
    else:
        return ((octets >> place) & 1).to(tl.int8)


@triton.jit
def _planes(octets: tl.tensor, first: tl.constexpr, count: tl.constexpr) -> tl.tensor:
    if count == 1:
        return _plane(octets, first)
    else:
        return tl.join(_planes(octets, first, count // 2), _planes(octets, first + count // 2, count // 2))


@triton.jit
def _widened(octets: tl.tensor) -> tl.tensor:
    planes = tl.reshape(_planes(octets, 0, 8), (octets.shape[0], STEP, 8))
    return tl.reshape(tl.permute(planes, 0, 2, 1), (octets.shape[0], 8 * STEP))


@triton.jit
def add_common_ones(total: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """`rows` and `columns` are bytes, which run along K."""
    return tl.dot(_widened(rows), tl.trans(_widened(tl.trans(columns))), total, out_dtype=tl.int32)


@triton.jit
def tile_of(tile: tl.tensor, m: tl.tensor, n: tl.tensor, height: tl.constexpr, width: tl.constexpr) -> tl.tuple:
    """The first row and column of a tile."""
    down, across = (m - 1) // height + 1, (n - 1) // width + 1
    first = tile // across // _BAND * _BAND
    band, place = tl.minimum(down - first, _BAND), tile - first * across
    return (first + place % band).to(tl.int64) * height, (place // band).to(tl.int64) * width


@triton.jit
def _similarity(both: tl.tensor, weights: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return divide(both.to(dtype), tl.maximum(weights - both, 1).to(dtype))


@triton.jit
def _keep_close(out: tl.tuple, both: tl.tensor, weights: tl.tensor, cell: tl.tuple, tanimoto: tl.constexpr) -> None:
    """List the pairs whose key is under their row's limit, in any order. They are counted even past the room."""
    limits, found, places, keys, room, diagonal = out
    i, j, m, n = cell
    limit = tl.load(limits + i, i < m, 0)
    passes = (i < m) & (j < n) & (j > i + diagonal)
    if tanimoto:  # few pass, so a rough test comes first, with a margin for rounding
        passes &= both.to(tl.float32) >= (weights - both).to(tl.float32) * (limit * -0.9999).to(tl.float32)
    else:
        passes &= weights - 2 * both < tl.ceil(limit).to(tl.int32)
    if tl.max(passes.to(tl.int32)) != 0:
        key = 0 - _similarity(both, weights, tl.float64) if tanimoto else (weights - 2 * both).to(tl.float64)
        passes &= key < limit
        slot = tl.atomic_add(found + tl.zeros_like(both), 1, passes, sem="relaxed")
        tl.store(places + slot, i * n + j, passes & (slot < room))
        tl.store(keys + slot, key, passes & (slot < room))


@triton.jit(do_not_specialize=["m"])
def _product(
    x: tl.tuple,
    y: tl.tuple,
    out: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    size: tl.tensor,
    bits: tl.tensor,
    epilogue: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    top, left = tile_of(tl.program_id(0), m, n, height, width)
    i, j, k = top + tl.arange(0, height)[:, None], left + tl.arange(0, width)[None, :], tl.arange(0, STEP)
    rows, columns = x[0] + tl.minimum(i, m - 1) * x[1] + k[None, :], y[0] + tl.minimum(j, n - 1) * y[1] + k[:, None]
    both = tl.zeros((height, width), tl.int32)
    for start in range(0, size, STEP):
        inside = k < size - start
        both = add_common_ones(
            both, tl.load(rows + start, inside[None, :], 0), tl.load(columns + start, inside[:, None], 0)
        )
    if epilogue == "or" or epilogue == "xor":
        ones, byte = both > 0 if epilogue == "or" else (both & 1) != 0, left // 8 + tl.arange(0, width // 8)[None, :]
        tl.store(out[0] + i * out[1] + byte, to_bytes(ones & (j < n)), (i < m) & (8 * byte < n))
    else:
        weights = tl.load(x[2] + i, i < m, 0) + tl.load(y[2] + j, j < n, 0)
        if epilogue == "close" or epilogue == "similar":
            _keep_close(out, both, weights, (i, j, m, n), epilogue == "similar")
        else:
            dtype: tl.constexpr = out[0].dtype.element_ty
            if epilogue == "tanimoto":
                score = _similarity(both, weights, dtype)
            elif epilogue == "hamming":
                score = weights - 2 * both
            else:
                score = bits - 2 * (weights - 2 * both)
            if len(out) > 3:  # a layer's scale and bias
                score = score.to(dtype) * tl.load(out[3] + j, j < n) + tl.load(out[4] + j, j < n)
            tl.store(out[0] + i * out[1] + j * out[2], score.to(dtype), (i < m) & (j < n))


class Rows(NamedTuple):
    """An operand as the kernel wants it: aligned bytes with zeros for padding, and perhaps each row's ones."""

    octets: torch.Tensor
    bits: int
    weights: torch.Tensor | None

    def part(self, start: int, stop: int) -> "Rows":
        return Rows(self.octets[start:stop], self.bits, None if self.weights is None else self.weights[start:stop])


def require_countable(bits: int) -> None:
    if bits >= MOST_BITS:
        raise ValueError(f'a row has {bits} bits, and a GPU takes fewer than 2²⁹; move the operands with .to("cpu")')


def as_rows(bits: Packed, big: bool, weigh: bool = True) -> Rows:
    """It borrows the memory if that is already so, in the bit order that `big` says."""
    (m, k), words = bits.shape, bits.words
    require_countable(k)
    ready = k and not (bits.transposed or bits.flipped or k % _ALIGN) and words.stride(1) == 1
    if ready and bits.big == big and (words.itemsize == 1 or not big) and words.stride(0) * words.itemsize % 16 == 0:
        result = bits._replace(words=words.view(torch.uint8))
    else:
        result = Packed.zeros(m, blocks(max(k, 1), _ALIGN) * _ALIGN, bits.device)._replace(big=big)
        packing.copy(result._replace(bits=k), bits)
    return Rows(result.words, k, packing.line_counts(result) if weigh else None)


def tile_shape(m: int, n: int, cells: int) -> dict[str, Any]:
    """`cells` is the most results that a thread can hold along with what its epilogue needs."""
    height, width = (16, 128) if m <= 32 else (128, 16) if n <= 32 else (64, 4 * cells) if cells < 64 else (128, 128)
    return {"height": height, "width": width, "num_warps": 8 if min(height, width) > 16 else 4, "num_stages": 3}


def feed(epilogue: str, x: Rows, y: Rows, out: tuple, cells: int = 64) -> None:
    m, n = len(x.octets), len(y.octets)
    shape = tile_shape(m, n, cells)
    operands = [(z.octets, z.octets.stride(0), *([] if z.weights is None else [z.weights])) for z in (x, y)]
    tiles = blocks(m, shape["height"]) * blocks(n, shape["width"])
    launch(_product, tiles, *operands, out, m, n, x.octets.shape[1], x.bits, epilogue=epilogue, **shape)


def _both(x: Packed, y: Packed, weigh: bool) -> tuple[Rows, Rows]:
    big = (x if x.shape[0] > y.shape[0] else y).big
    return as_rows(x, big, weigh), as_rows(y, big, weigh)


def count(metric: str, x: Packed, y: Packed, out: torch.Tensor, *affine: torch.Tensor) -> None:
    """`out[i, j] = metric(x[i], y[j])`, optionally times a scale and plus a bias for each j."""
    if metric == "tanimoto" and out.itemsize == 4 and x.shape[1] > 2**24:  # float32 cannot hold the counts
        count(metric, x, y, wide := torch.empty_like(out, dtype=torch.float64))
        out.copy_(wide)
    elif out.numel():
        cells = 32 if out.itemsize == 8 or metric == "tanimoto" else 64
        feed(metric, *_both(x, y, True), (out, *out.stride(), *(vector.contiguous() for vector in affine)), cells)


def multiply(operation: str, a: Packed, b: Packed) -> Packed:
    """The product whose sum is "or" or "xor"."""
    result = Packed.empty(a.shape[0], b.shape[1], a.device)
    if result.words.numel():
        feed(operation, *_both(a, b.T, False), (result.words, result.words.stride(0)))
    return result


def closure(graph: Packed, reflexive: bool) -> Packed:
    """By squaring, which doubles the length of the paths covered, until that adds nothing."""
    n = graph.shape[0]
    paths = packing.copy(Packed.empty(n, n, graph.device), graph)
    before, ones = 0, packing.count_ones(paths)
    while ones != before:
        paths.words.bitwise_or_(multiply("or", paths, paths).words)
        before, ones = ones, packing.count_ones(paths)
    if reflexive:
        nodes = torch.arange(n, device=graph.device)
        paths.words[nodes, nodes // 8] |= (1 << nodes % 8).to(torch.uint8)
    return paths
