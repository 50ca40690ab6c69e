"""GF(2) products against M4RI, which runs on one thread. Each side starts and ends with rows of packed bits."""

import ctypes
import ctypes.util

import numpy as np
import scipy.sparse

import oddmul as om
from benchmarks.harness import Race, Side
from benchmarks.peers import borrow, packed_bytes
from oddmul.cpu import target as targets

_library = ctypes.util.find_library("m4ri")
if _library is None:
    raise SystemExit("The GF(2) races need M4RI: `apt-get install libm4ri-dev` or `brew install m4ri`.")
m4ri = ctypes.CDLL(_library)
m4ri.mzd_init.restype = m4ri.mzd_mul.restype = ctypes.c_void_p


class Matrix:
    """An `mzd_t`, and its words as an array."""

    class _Header(ctypes.Structure):  # as in release 20200125
        _fields_ = (
            *((name, ctypes.c_int) for name in ("nrows", "ncols", "width", "rowstride", "offset_vector", "row_offset")),
            ("flags_and_padding", ctypes.c_uint8 * 16),
            ("high_bitmask", ctypes.c_uint64),
            ("blocks", ctypes.c_void_p),
            ("rows", ctypes.POINTER(ctypes.POINTER(ctypes.c_uint64))),
        )

    def __init__(self, address):
        self.pointer, self.free = ctypes.c_void_p(address), m4ri.mzd_free

    def __del__(self):
        self.free(self.pointer)

    def octets(self):
        header = self._Header.from_address(self.pointer.value)
        return np.ctypeslib.as_array(header.rows[0], (header.nrows, header.rowstride)).view(np.uint8)

    def bits(self):
        return borrow(self.octets())[:, : self._Header.from_address(self.pointer.value).ncols].copy()


def product(m, n, k, target=None, threads=None):
    a, b = Matrix(m4ri.mzd_init(m, k)), Matrix(m4ri.mzd_init(k, n))
    m4ri.mzd_randomize(a.pointer), m4ri.mzd_randomize(b.pointer)
    x, y, every = a.bits(), b.bits(), om.get_num_threads()

    def ours():
        om.set_num_threads(threads or every)
        result = om.gf2.matmul(x, y)
        om.set_num_threads(every)
        return result

    peer = Side(lambda: Matrix(m4ri.mzd_mul(None, a.pointer, b.pointer, 0)), lambda c: packed_bytes(c.bits()))
    size = f"{m}" if m == n == k else f"{m} × {k} by {k} × {n}"
    return Race(f"GF(2) {size}{', one thread' if threads else ''}", Side(ours, packed_bytes), {"M4RI": peer}, target)


def syndromes(bits, words):
    """LDPC checks of six bits each, in CSR. SciPy takes a byte for each bit of the words, and oddmul packs them."""
    rng, checks = np.random.default_rng(0), bits // 2
    h = scipy.sparse.random_array((checks, bits), density=6 / bits, format="csr", rng=rng).astype(bool).astype(np.uint8)
    x = rng.integers(0, 2, (bits, words), np.uint8)
    job = f"GF(2) sparse {checks} × {bits} by {bits} × {words}"
    return Race(job, Side(lambda: om.gf2.matmul(h, x)), {"SciPy": Side(lambda: h @ x & 1)})


def races():
    for n in 1024, 4096, 16384:
        yield product(n, n, n, 5 if targets.current().affine else 2)
    yield product(4096, 4096, 4096, threads=1)
    for shape in (64,) * 3, (256,) * 3, (3001, 2777, 5003), (100_000, 200, 400), (200, 100_000, 400):
        yield product(*shape)
    for shape in (1, 8192, 8192), (8192, 1, 8192), (16, 8192, 8192), (8192, 16, 8192):
        yield product(*shape)
    for shape in (400_000, 1), (20_000, 1000):
        yield syndromes(*shape)
