"""±1 convolution for groups of few channels, as in depthwise and first layers, where a patch is too short to pack.

Lanes run along a row of the image, whose signs are small integers with zeros for padding.
"""

from functools import lru_cache

import numpy as np

from oddmul.cpu import threads
from oddmul.cpu.compile import kernel
from oddmul.cpu.staging import BOOL, BYTE, INDEX, WORD, Variable, ceiling, chunks, constant, least, loop, when, where
from oddmul.cpu.vector import first_lanes
from oddmul.cpu.views import Arguments, Layout, layout
from oddmul.window import Window

_LANES = 32
_BLOCK = 1 << 14  # signs that a task expands at a time, if one row of results needs no more
_LARGEST_BLOCK = 1 << 21


def _number(terms: int) -> np.dtype:
    return np.dtype("int8" if terms < 128 else "int16")


def _pitch(across: Window) -> int:
    return across.padding + across.size + across.trailing + _LANES * across.stride


def _cycles(channels: int, down: Window, across: Window) -> float:
    """For each result."""
    terms, lanes = channels * down.taps * across.taps, across.steps / ceiling(across.steps, _LANES)
    return (10 + 1.5 * terms * _number(terms).itemsize * across.stride) / lanes


@lru_cache(maxsize=256)
def suits(channels: int, filters: int, down: Window, across: Window) -> bool:
    """Whether this is quicker than the bit product, for a group of this many channels and filters."""
    taps = down.taps * across.taps
    if across.stride > 4 or channels * taps >= 1 << 15 or channels * down.reach * _pitch(across) > _LARGEST_BLOCK:
        return False
    return _cycles(channels, down, across) < 3 + taps * ceiling(channels, 8) / 32 + (60 + 4 * taps) / filters


def _convolve(number: np.dtype, stride: int, form: Layout, scaled: bool) -> None:
    arguments = Arguments()
    planes, out = arguments.matrix(Layout(BYTE, 2, True, False)), arguments.matrix(form)
    flips, places = arguments.matrix(Layout(number, 2, True, False)), arguments.pointer(INDEX)
    block, dtype = arguments.pointer(number), form.dtype.newbyteorder("=")
    affine = [arguments.pointer(dtype) for _ in range(2 * scaled)]
    groups, channels, high, wide, above, before, down, rows, lines, pitch, per_task = arguments.integers(11)
    block += arguments.task * channels * lines * pitch
    filters, parts = flips.rows // groups, ceiling(out.rows, rows)
    for item in loop(*arguments.span(per_task, out.shape[0] * groups * parts)):
        member, first = item // parts, item % parts * rows
        for channel in loop(0, channels):
            for line in loop(0, lines):
                y, to = first * down - above + line, block + ((channel * lines + line) * pitch + before)
                for x in loop(0, wide, _LANES):
                    signs, bit = Variable(constant(0, number, _LANES)), y * wide + x
                    with when((y >= 0) & (y < high), likely=True):
                        octets = planes.load(
                            member * channels + channel, bit >> 3, 8, least(planes.columns - (bit >> 3), 8)
                        )
                        ones = (octets.view(WORD)[0] >> (bit & 7).astype(WORD)).astype("uint32").view(BOOL)
                        real = first_lanes(least(wide - x, _LANES), _LANES)
                        signs.value = where(real, where(ones, constant(1, number), -1), 0)
                    (to + x).store(signs.value)
        for each in loop(0, filters):
            channel, negatives = member % groups * filters + each, Variable(constant(0, number))
            results, flip = out.member(member * filters + each), flips.at(channel, 0)
            for term in loop(0, flips.columns):  # -x is (x ^ -1) + 1
                negatives.value -= flip[term]
            for row in loop(0, least(out.rows - first, rows)):
                for x, count in chunks(0, out.columns, _LANES):
                    start, total = block + (row * down * pitch + x * stride), Variable(negatives.value.splat(_LANES))
                    for term in loop(0, flips.columns):
                        seen = (start + places[term]).load(_LANES * stride).shuffle(range(0, _LANES * stride, stride))
                        total.value += seen ^ flip[term]
                    result = total.value.astype(dtype)
                    result = result * affine[0][channel] + affine[1][channel] if affine else result
                    results.store(first + row, x, result, count)


@lru_cache(maxsize=256)
def _plan(channels: int, down: Window, across: Window) -> tuple[int, int, int, np.ndarray]:
    """A block's rows of results, its lines for each channel, their pitch, and where each term lies in it."""
    pitch = _pitch(across)
    rows = min(down.steps, 1 + max(0, _BLOCK // (channels * pitch) - down.reach) // down.stride)
    lines = (rows - 1) * down.stride + down.reach
    y, x, channel = np.ogrid[: down.taps, : across.taps, :channels]
    return (
        rows,
        lines,
        pitch,
        ((channel * lines + y * down.dilation) * pitch + x * across.dilation).astype(INDEX).ravel(),
    )


def conv2d(
    planes: np.ndarray,
    filters: np.ndarray,
    channels: int,
    windows: tuple[Window, Window],
    out: np.ndarray,
    *affine: np.ndarray,
) -> None:
    """As `convolution.conv2d`, from a row of packed pixels for each channel of each image."""
    (down, across), groups = windows, len(planes) // (len(out) * channels)
    rows, lines, pitch, places = _plan(channels, down, across)
    number, ones = _number(len(places)), np.unpackbits(filters, -1, channels, "little")
    flips = np.subtract(ones.reshape(len(filters), -1), 1, dtype=number, order="C", casting="unsafe")
    seconds = out.size * _cycles(channels, down, across) / 3e9
    per_task, tasks = threads.share(len(out) * groups * ceiling(down.steps, rows), seconds)
    arrays = planes, out, flips, places, np.zeros((tasks, channels, lines, pitch), number), *affine
    sizes = groups, channels, down.size, across.size, down.padding, across.padding, down.stride, rows, lines, pitch
    code = kernel(_convolve, number, across.stride, layout(out), bool(affine))
    threads.run(code, arrays, (*sizes, per_task), tasks, seconds, out.size * len(places))
