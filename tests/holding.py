"""The many ways in which users hold the same numbers or bits, each in memory that ends at an unmapped page."""

import ctypes
import functools
import mmap
import os
import sys

import numpy as np

import oddmul as om
from oddmul.cpu import target as targets


def families():
    """All of them, or those that ODDMUL_TEST_TARGETS lists."""
    return os.environ.get("ODDMUL_TEST_TARGETS", ",".join(targets.FAMILIES)).split(",")


def guarded(array, at_start=False):
    """A C-ordered copy whose last byte is the last readable one, or whose first is the first."""
    array, page = np.asarray(array), mmap.PAGESIZE
    if sys.platform == "win32":
        return array.copy()
    size = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for edge in 0, page + size:
        assert _mprotect()(ctypes.c_void_p(memory.ctypes.data + edge), ctypes.c_size_t(page), 0) == 0
    start = page if at_start else page + size - array.nbytes
    result = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    result[...] = array
    return result


@functools.cache
def _mprotect():
    return ctypes.CDLL(None).mprotect


ORDERS = ["rows", "columns", "strided", "reversed"]


def held(array, order):
    """An equal, writable array with other strides."""
    if order == "columns":
        return guarded(array.T).T
    if order == "strided":
        return guarded(np.repeat(array, 2, axis=-1))[..., 1::2]
    if order == "reversed":
        return np.flip(guarded(np.flip(array)))
    return guarded(array)


# By name: bit order, word type, offset, the order of the words in memory, and whether the lines are columns.
CONVENTIONS = {
    "plain": ("little", "u1", None, "rows", False),
    "transposed": ("little", "u1", None, "rows", True),
    "big": ("big", "u1", None, "rows", False),
    "offset": ("big", "i1", 128, "rows", False),
    "words": ("little", "i8", None, "rows", False),
    "big words, transposed": ("big", ">u4", None, "rows", True),
    "strided": ("little", "u4", None, "columns", False),
}


def packed(values, convention):
    """A BitMatrix of `values` that borrows a buffer with ones in its padding."""
    bitorder, word, offset, order, transposed = CONVENTIONS[convention]
    lines, word = np.asarray(values, bool).T if transposed else np.asarray(values, bool), np.dtype(word)
    padded = np.pad(lines, ((0, 0), (0, -lines.shape[1] % (8 * word.itemsize))), constant_values=True)
    octets = np.ascontiguousarray(np.packbits(padded, axis=1, bitorder=bitorder))
    words = octets.view(f"{'>' if bitorder == 'big' else '<'}u{word.itemsize}")
    words = (words.astype(int) - offset if offset else words).astype(word)
    bits = om.BitMatrix.from_packed(held(words, order), bitorder=bitorder, nbits=lines.shape[1], offset=offset)
    return bits.T if transposed else bits


def awkward_sizes(rng, count, largest):
    """Triples of sizes, most of them next to a power of two."""
    edges = [size + step for size in 2 ** np.arange(1, 14) for step in (-1, 0, 1) if size <= largest]
    for _ in range(count):
        yield tuple(int(rng.choice(edges) if rng.random() < 0.7 else rng.integers(1, largest)) for _ in range(3))


def counts(a, b):
    """How many k have both a[i, k] and b[k, j]. It is exact below 2**24."""
    return (np.asarray(a, np.float32) @ np.asarray(b, np.float32)).astype(np.int64)


def same(found, expected):
    np.testing.assert_array_equal(np.asarray(found), np.asarray(expected).astype(np.asarray(found).dtype), strict=True)
    np.testing.assert_array_equal(np.asarray(found), expected)
