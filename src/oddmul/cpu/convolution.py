"""±1 convolution as a batch of bit products: filters, a row each, against the packed patches of an image."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from oddmul.cpu import counts, sinks
from oddmul.cpu.packing import by_rows
from oddmul.cpu.views import layout
from oddmul.packed import Packed

_PATCH_BYTES = 1 << 23  # gathered at a time
SPARE = 64  # elements that a kernel may read past the end of a vector


class Window(NamedTuple):
    """How a filter moves along one axis."""

    size: int  # of the input
    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def steps(self) -> int:
        return (self.size + 2 * self.padding - self.dilation * (self.taps - 1) - 1) // self.stride + 1

    def outside(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct sets of taps that fall in the padding, and which one each step has."""
        places = np.arange(self.steps)[:, None] * self.stride + np.arange(self.taps) * self.dilation - self.padding
        masks = (places < 0) | (places >= self.size)
        changes = np.append(True, (masks[1:] != masks[:-1]).any(1))
        return masks[changes], changes.cumsum() - 1


def channels_last(bits: Packed, items: int, channels: int) -> np.ndarray:
    """From a row for each channel of each item to bytes of shape (items, columns, channels / 8), padded with zeros."""
    words, size = by_rows(bits).words, (channels + 7) // 8
    if channels % 8:
        padded = np.zeros((items, 8 * size, words.shape[1]), np.uint8)
        padded[:, :channels] = words.reshape(items, channels, words.shape[1])
        words = padded.reshape(items * 8 * size, words.shape[1])
    return by_rows(Packed(words, bits.shape[1]).T).words.reshape(bits.shape[1], items, size).swapaxes(0, 1)


def conv2d(
    images: np.ndarray, filters: np.ndarray, channels: int, windows: list[Window], out: np.ndarray, *affine: np.ndarray
) -> None:
    """Write `out`, which is C-contiguous, optionally times a scale and plus a bias for each filter.

    `images` has shape (batch, groups, height, width, bytes) and `filters` (filters, height, width, bytes), where the
    bytes hold the `channels` of a group and then zeros.
    """
    (batch, groups, _, _, size), (down, across) = images.shape, windows
    # Padding is read as -1, so its taps took away their weights. Spare bits agree on both sides, and added 1.
    (row_masks, row_kinds), (column_masks, column_kinds) = down.outside(), across.outside()
    masks = (row_masks[:, None, :, None] | column_masks[:, None, :]).reshape(-1, down.taps * across.taps)
    sums = 2 * np.bitwise_count(filters).sum(-1, np.int32).reshape(len(filters), -1) - channels
    offsets = np.einsum("ft,kt->fk", sums, masks.astype(np.int32), order="C") - masks.shape[1] * (8 * size - channels)
    kinds = np.append(row_kinds[:, None] * len(column_masks) + column_kinds, np.zeros(SPARE, np.int64))

    padded = np.zeros((batch, groups, *(w.size + 2 * w.padding for w in windows), size), np.uint8)
    padded[:, :, down.padding : down.padding + down.size, across.padding : across.padding + across.size] = images
    pixels = padded.view(f"V{size}")[..., 0]
    steps, taps = (
        [stride * x for stride, x in zip(pixels.strides[2:], by)]
        for by in ((down.stride, across.stride), (down.dilation, across.dilation))
    )
    shape = batch, groups, down.steps, across.steps, down.taps, across.taps
    patches = as_strided(pixels, shape, (*pixels.strides[:2], *steps, *taps))

    row_bytes = down.taps * across.taps * size
    rows = max(1, _PATCH_BYTES // (groups * across.steps * row_bytes))
    together = max(1, rows // down.steps)
    weights, results = filters.reshape(groups, -1, row_bytes), out.reshape(batch, groups, len(filters) // groups, -1)
    for first in range(0, batch, together):
        for row in range(0, down.steps, rows):
            some = np.ascontiguousarray(patches[first : first + together, :, row : row + rows])
            right = some.reshape(len(some), groups, -1, down.taps * across.taps).view(np.uint8)
            left = np.broadcast_to(weights, (len(some), *weights.shape))
            part = results[first : first + together, :, :, row * across.steps : (row + rows) * across.steps]
            arrays = part, offsets, kinds[row * across.steps :], *affine
            operands = Packed(left, 8 * row_bytes), Packed(right, 8 * row_bytes)
            counts.feed(sinks.Features, (layout(part), bool(affine)), arrays, *operands, members=len(some) * groups)


def linear(x: Packed, weights: Packed, out: np.ndarray, *affine: np.ndarray) -> None:
    """`out = x @ weights.T * scale + bias`."""
    swapped = counts.swaps(out)
    x, weights, out = (weights, x, out.T) if swapped else (x, weights, out)
    spared = (np.concatenate([vector, np.zeros(SPARE, vector.dtype)]) for vector in affine)
    counts.feed(sinks.Scaled, (layout(out), swapped), (out, *spared), x, weights)
