"""Inputs and peers that several families share."""

from concurrent.futures import ThreadPoolExecutor

import numkong
import numpy as np

import oddmul as om

THREADS = om.get_num_threads()
_pool = ThreadPoolExecutor(THREADS)


def random_bytes(seed, rows, bits):
    return np.random.default_rng(seed).integers(0, 256, (rows, bits // 8), dtype=np.uint8)


def borrow(packed):
    return om.BitMatrix.from_packed(packed, bitorder="little")


def packed_bytes(bits):
    return bits.to_packed(bitorder="little")


def on_all_cores(kernel, pack, x, y, dtype, kind="uint1"):
    """One of NumKong's packed products, with its rows shared out among threads."""
    packed, out = pack(y, dtype=kind), np.empty((len(x), len(y)), dtype)
    tensor = numkong.from_dlpack(out)  # so that both sides use NumPy's allocator, which asks for huge pages
    if out.size * x.shape[1] < 1 << 22:
        kernel(x, packed, out=tensor)
        return out
    edges = np.linspace(0, len(x), THREADS + 1).astype(int).tolist()
    list(_pool.map(lambda start, end: kernel(x, packed, out=tensor, start_row=start, end_row=end), edges, edges[1:]))
    return out


def numkong_hamming(x, y):
    return on_all_cores(numkong.hammings_packed, numkong.hammings_pack, x, y, np.uint32)


def numkong_dots(x, y, kind="uint1"):
    return on_all_cores(numkong.dots_packed, numkong.dots_pack, x, y, np.uint32 if kind == "uint1" else np.int32, kind)
