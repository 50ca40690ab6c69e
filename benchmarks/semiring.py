"""Semiring products against tropical-gemm, NumPy and torch, and against the processor's limit."""

import numpy as np
import torch
import tropical_gemm

import oddmul as om
from benchmarks.harness import Race, Side
from oddmul.semiring import LOG, MAX_MIN, MIN_PLUS, Semiring


def operands(m, n, k, dtype=np.float32, batch=()):
    rng = np.random.default_rng(0)
    return [(100 * rng.random((*batch, *shape))).astype(dtype) for shape in ((m, k), (k, n))]


def by_numpy(a, b, over):
    """Broadcasting, a few rows at a time."""
    if a.ndim > 2 or a.size * b.shape[1] <= 1 << 20:
        return over.add.reduce(over.multiply(a[..., None], b[..., None, :, :]), axis=-2)
    step = max(1, (1 << 20) // b.size)
    return np.vstack([over.add.reduce(over.multiply(a[i : i + step, :, None], b), 1) for i in range(0, len(a), step)])


def min_plus(m, n, k, target=None, dtype=np.float32, over=MIN_PLUS, hold=np.asarray, note=""):
    a, b = operands(m, n, k, dtype)
    suffix = {np.float32: "", np.float64: "_f64", np.int32: "_i32", np.int64: "_i64"}[dtype]
    peers = {"tropical-gemm": Side(lambda: getattr(tropical_gemm, f"minplus_matmul_2d{suffix}")(a, b))}
    if m * n * k <= 1 << 26:
        peers["NumPy"] = Side(lambda: by_numpy(a, b, over))
    size, x, y = f"{m}" if m == n == k else f"{m} × {k} by {k} × {n}", hold(a), hold(b)
    return Race(
        f"Min-plus {size}, {np.dtype(dtype)}{note}", Side(lambda: om.semiring.matmul(x, y, over)), peers, target
    )


def against_blas(n):
    """Equal times mean that an add and a minimum run as fast as BLAS's one fused multiply-add."""
    a, b = operands(n, n, n)
    ours, blas = (Side(run, np.shape) for run in (lambda: om.semiring.matmul(a, b, MIN_PLUS), lambda: a @ b))
    return Race(f"Min-plus {n}, against an ordinary product", ours, {"OpenBLAS": blas})


def witnesses(n):
    a, b = operands(n, n, n)
    ours = Side(lambda: om.semiring.matmul(a, b, MIN_PLUS, return_witness=True), lambda pair: pair[0].ravel())
    peer = Side(lambda: tropical_gemm.minplus_matmul_with_argmax(a, b), lambda pair: np.ravel(pair[0]))
    return Race(f"Min-plus {n} with witnesses", ours, {"tropical-gemm": peer})


def other(name, over, n, batch=(), scale=1.0):
    a, b = (x * np.float32(scale) for x in operands(n, n, n, batch=batch))
    peers = {"NumPy": Side(lambda: by_numpy(a, b, over))}
    if over is LOG:
        x, y = torch.from_numpy(a), torch.from_numpy(b)
        peers["torch"] = Side(lambda: torch.stack([torch.logsumexp(row[:, None] + y, 0) for row in x]))
    return Race(name, Side(lambda: om.semiring.matmul(a, b, over)), peers, tolerance=1e-5)


def races():
    yield min_plus(1024, 1024, 1024, 3)
    yield min_plus(2048, 2048, 2048, 3)
    own = Semiring(add=lambda x, y: np.minimum(x, y), multiply=lambda x, y: x + y, zero=np.inf)
    yield min_plus(1024, 1024, 1024, over=own, note=", a user's own")
    yield min_plus(1024, 1024, 1024, hold=torch.from_numpy, note=", tensors")
    yield against_blas(1024)
    yield against_blas(2048)
    for dtype in np.float64, np.int32, np.int64:
        yield min_plus(1024, 1024, 1024, dtype=dtype)
    yield witnesses(1024)
    for shape in (8,) * 3, (64,) * 3, (256,) * 3, (1001, 777, 1313), (1, 4096, 4096), (4096, 1, 4096), (50_000, 12, 12):
        yield min_plus(*shape)
    yield other("Min-plus, 20000 products of 8 × 8", MIN_PLUS, 8, (20_000,))
    yield other("Max-min 512", MAX_MIN, 512)
    yield other("LOG 512, entries within 10 of each other", LOG, 512, scale=0.1)
    yield other("LOG 512, entries spread over 1000", LOG, 512, scale=10)
    yield other("Manhattan distances 512, a user's own", Semiring(np.add, lambda x, y: abs(x - y), 0), 512)
