"""Packing, unpacking and transposing bits, against NumPy."""

import numpy as np

import oddmul as om
from benchmarks.harness import Race, Side
from benchmarks.peers import borrow, packed_bytes, random_bytes


def booleans(m, n, target=None):
    x = np.random.default_rng(0).random((m, n)) < 0.5
    peer = Side(lambda: np.packbits(x, axis=1, bitorder="little"))
    return Race(f"Packing {m} × {n} booleans", Side(lambda: om.BitMatrix(x), packed_bytes), {"NumPy": peer}, target)


def races():
    yield booleans(4096, 4096, 1)
    for shape in (1000, 1001), (1_000_000, 20), (1, 10_000_000), (64, 64):
        yield booleans(*shape)
    x = np.random.default_rng(0).standard_normal((20_000, 768), np.float32)
    peer = Side(lambda: np.packbits(x >= 0, axis=1, bitorder="little"))
    yield Race("Signs of 20000 × 768 floats", Side(lambda: om.BitMatrix.from_signs(x), packed_bytes), {"NumPy": peer})
    data = random_bytes(0, 4096, 4096)

    def unpacked():
        return np.unpackbits(data, axis=1, bitorder="little")

    yield Race("Unpacking 4096 × 4096", Side(lambda: borrow(data).to_dense()), {"NumPy": Side(unpacked)})
    peer = Side(lambda: np.packbits(unpacked().T, axis=1, bitorder="little"))
    yield Race("Transposing 4096 × 4096", Side(lambda: packed_bytes(borrow(data).T)), {"NumPy": peer})
    peer = Side(lambda: np.bitwise_count(data.view(np.uint64)).sum())
    yield Race("Counting 4096 × 4096", Side(lambda: borrow(data).count()), {"NumPy": peer})
