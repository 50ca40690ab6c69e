"""±1 convolution as a batch of bit products: filters, a row each, against the packed patches of an image."""

import operator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from oddmul import spill
from oddmul.cpu import counts, packing, sinks, threads
from oddmul.cpu.compile import kernel
from oddmul.cpu.staging import BOOL, BYTE, INDEX, WORD, Variable, branches, chunks, constant, index, loop, perform
from oddmul.cpu.vector import fold_lanes, popcount
from oddmul.cpu.views import Arguments, Layout, layout
from oddmul.packed import Packed
from oddmul.window import Window

_PATCH_BYTES = 1 << 23  # gathered at a time
_FEW_PIXELS = 33  # results of an image; fewer would leave most of a tile idle
SPARE = 64  # elements that a kernel may read past the end of a vector
_COUNT = np.dtype("int32")


def _turned(bits: Packed) -> np.ndarray:
    rows, columns = bits.shape
    words = spill.empty((rows, (columns + 7) // 8), BYTE, bits.words)
    words[:, -1:] = 0
    return packing.copy(Packed(words, columns), bits).words


def _pack(x: np.ndarray, lines: int, rule: str) -> np.ndarray | None:
    """Rows of bytes, from the values of `x` in C order."""
    if not x.flags.c_contiguous:
        source, x = x, spill.empty(x.shape, x.dtype, x)
        x[...] = source
    bits = packing.pack(x.reshape(lines, x.size // max(lines, 1)), rule)
    return None if bits is None else _turned(bits) if bits.transposed else bits.words


class Planes(NamedTuple):
    """A batch of images, with the pixels of each channel as one run of bits."""

    bits: np.ndarray  # contiguous bytes
    channels: int
    item_bits: int  # from one image to the next
    channel_bits: int


def pack_planes(x: np.ndarray, rule: str) -> Planes | None:
    """None if a value breaks the rule."""
    (items, channels, height, width), last = x.shape, x.transpose(0, 2, 3, 1)
    turns = channels >= 8 and last.flags.c_contiguous and not x.flags.c_contiguous
    if (words := _pack(last, items * height * width, rule) if turns else _pack(x, 1, rule)) is None:
        return None
    words, area = _turned(Packed(words, channels).T) if turns else words, height * width
    return Planes(words, channels, *((area, 8 * words.shape[1]) if turns else (channels * area, area)))


def pack_channels(x: np.ndarray, groups: int, rule: str) -> np.ndarray | None:
    """From values (items, channels, height, width) to bytes (items, groups, height, width, a group's channels / 8)."""
    items, channels, height, width = x.shape
    each, last = channels // groups, x.transpose(0, 2, 3, 1)
    size, members = (each + 7) // 8, items * groups
    if last.flags.c_contiguous and each > 1:
        words = _pack(last, members * height * width, rule)
        return None if words is None else words.reshape(items, height, width, groups, size).transpose(0, 3, 1, 2, 4)
    if (words := _pack(x, items * channels, rule)) is None:
        return None
    if each % 8:
        padded = spill.empty((members, 8 * size, words.shape[1]), BYTE, words)
        padded[:, :each], padded[:, each:] = words.reshape(members, each, words.shape[1]), 0
        words = padded.reshape(members * 8 * size, words.shape[1])
    words = _turned(Packed(words, height * width).T)
    return words.reshape(height, width, items, groups, size).transpose(2, 3, 0, 1, 4)


@lru_cache(maxsize=256)
def _edges(window: Window) -> tuple[np.ndarray, np.ndarray]:
    """The distinct runs of taps that fall inside the input, as first and stop, and which one each step has."""
    start = window.padding - np.arange(window.steps, dtype=INDEX) * window.stride
    runs = np.stack([-(-edge // window.dilation) for edge in (start, start + window.size)], 1).clip(0, window.taps)
    changes = np.append(True, (runs[1:] != runs[:-1]).any(1))
    return runs[changes], changes.cumsum(dtype=INDEX) - 1


def _offsets() -> None:
    """Padding is read as -1, so its taps take away their weights; and spare bits agree, so each adds 1. Undo both."""
    arguments = Arguments()
    filters, out = arguments.matrix(Layout(BYTE, 4, True, False)), arguments.pointer(_COUNT)
    sums = arguments.matrix(Layout(INDEX, 2, True, False))  # of the weights above and to the left of each corner
    down, across = (arguments.matrix(Layout(INDEX, 2, True, False)) for _ in range(2))
    channels, (count, high, wide, size) = arguments.integer(), filters.shape
    for each in loop(0, count):
        for y in loop(0, high):
            taps, so_far = filters.member(each * high + y), Variable(0)
            for x in loop(0, wide):
                for byte, rest in chunks(0, size, 16):
                    so_far.value += 2 * index(
                        fold_lanes(operator.add, popcount(taps.load(x, byte, 16, rest).view(WORD)))
                    )
                so_far.value -= channels
                sums.at(y + 1, x + 1).store(sums.at(y, x + 1).load() + so_far.value)
        whole = sums.at(high, wide).load() - high * wide * (8 * size - channels)
        for i in loop(0, down.rows):
            for j in loop(0, across.rows):
                a, b, c, d = (
                    sums.at(down.at(i, y).load(), across.at(j, x).load()).load() for y in (0, 1) for x in (0, 1)
                )
                out[(each * down.rows + i) * across.rows + j] = (whole - (a - b - c + d)).astype(_COUNT)


def _gather(size: int) -> None:
    """Patches for some rows of results, with zeros for padding, and the kind of edge that each one meets."""
    arguments = Arguments()
    images, to = arguments.matrix(Layout(BYTE, 5, True, False)), arguments.pointer(BYTE)
    kinds, row_kinds, column_kinds = (arguments.pointer(INDEX) for _ in range(3))
    down, across = (Window._make(arguments.integers(6)) for _ in range(2))
    first, rows, columns, each_row, per_task = arguments.integers(5)
    length, groups, steady = index(size), images.shape[1], constant(0, BOOL)
    for item in loop(*arguments.span(per_task, images.shape[0] * groups * rows)):
        member, row = item // rows, item % rows
        image = images.data + (member // groups * images.strides[0] + member % groups * images.strides[1])
        for j in loop(0, columns * index(member == 0)):
            kinds[row * columns + j] = row_kinds[first + row] * each_row + column_kinds[j]
        for i in loop(0, down.taps):
            y = (first + row) * down.stride + i * down.dilation - down.padding
            for j in loop(0, across.taps):
                for column in loop(0, columns):
                    x = column * across.stride + j * across.dilation - across.padding
                    patch = to + (((item * columns + column) * down.taps + i) * across.taps + j) * size
                    for inside in branches((y >= 0) & (y < down.size) & (x >= 0) & (x < across.size), likely=True):
                        if inside:
                            pixel = image + (y * images.strides[2] + x * images.strides[3])
                            perform("llvm.memcpy", patch, pixel, length, steady)
                        else:
                            perform("llvm.memset", patch, constant(0, BYTE), length, steady)


def conv2d(
    images: np.ndarray,
    filters: np.ndarray,
    channels: int,
    windows: tuple[Window, Window],
    out: np.ndarray,
    *affine: np.ndarray,
) -> None:
    """Write `out`, optionally times a scale and plus a bias for each filter.

    `images` has shape (batch, groups, height, width, bytes) and `filters` (filters, height, width, bytes), where the
    bytes hold the `channels` of a group and then zeros.
    """
    (batch, groups, _, _, size), (down, across), filters = images.shape, windows, np.ascontiguousarray(filters)
    (row_runs, row_kinds), (column_runs, column_kinds), (high, wide) = _edges(down), _edges(across), out.shape[2:]
    offsets = np.empty((len(filters), len(row_runs) * len(column_runs)), _COUNT)
    sums = np.zeros((down.taps + 1, across.taps + 1), INDEX)
    threads.run(kernel(_offsets), (filters, offsets, sums, row_runs, column_runs), (channels,))

    joined = batch > 1 and high * wide < _FEW_PIXELS  # then the images are the columns of one product
    row_bytes, direct = down.taps * across.taps * size, out.strides[2] == wide * out.strides[3] and not joined
    rows = max(1, _PATCH_BYTES // (wide * (groups * row_bytes + (8 if direct else out.itemsize * len(filters)))))
    together, weights = max(1, rows // high), filters.reshape(1, groups, -1, row_bytes)
    for first in range(0, batch, together):
        for row in range(0, high, rows):
            some, wanted = images[first : first + together], out[first : first + together, :, row : row + rows]
            count, seconds = wanted.shape[2] * wide, wanted.size / len(filters) * groups * (row_bytes + 200) * 1e-10
            per_task, tasks = threads.share(len(some) * groups * wanted.shape[2], seconds)
            integers = *down, *across, row, wanted.shape[2], wide, len(column_runs), per_task
            products, copies = (1, len(some)) if joined else (len(some), 1)
            some, wanted = (x.swapaxes(0, 1) if joined else x for x in (some, wanted))
            patches = np.empty((products, groups, copies * count, row_bytes), BYTE)
            kinds = np.zeros(copies * count + SPARE, INDEX)
            threads.run(
                kernel(_gather, size), (some, patches, kinds, row_kinds, column_kinds), integers, tasks, seconds
            )
            if joined:
                kinds[:-SPARE].reshape(copies, count)[1:] = kinds[:count]
            results = wanted if direct else np.empty(wanted.shape, out.dtype)
            part = results.reshape(products, groups, -1, copies * count)
            left = weights if products == 1 else np.broadcast_to(weights, (products, *weights.shape[1:]))
            arrays, x, y = (part, offsets, kinds, *affine), Packed(left, 8 * row_bytes), Packed(patches, 8 * row_bytes)
            counts.feed(sinks.Features, (layout(part), bool(affine)), arrays, x, y, members=products * groups)
            if not direct:
                wanted[...] = results


def linear(x: Packed, weights: Packed, out: np.ndarray, *affine: np.ndarray) -> None:
    """`out = x @ weights.T * scale + bias`."""
    swapped = counts.swaps(out)
    x, weights, out = (weights, x, out.T) if swapped else (x, weights, out)
    spared = (np.concatenate([vector, np.zeros(SPARE, vector.dtype)]) for vector in affine)
    counts.feed(sinks.Scaled, (layout(out), swapped), (out, *spared), x, weights)
