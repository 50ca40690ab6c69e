"""Room for an array whose size follows that of the user's data, which may be in a file larger than memory."""

import itertools
import math
import mmap
import tempfile
from typing import Any

import numpy as np

HEAP_BYTES = 1 << 24
_ZEROS = 1 << 16


def _is_mapped(owner: Any) -> bool:
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return isinstance(owner, mmap.mmap)


def empty(shape: tuple[int, ...], dtype: Any, source: np.ndarray | None) -> np.ndarray:
    """As `np.empty`. But if the array is large and `source` is a memory map, it maps a temporary file too."""
    if not _is_mapped(source) or (size := math.prod(shape) * np.dtype(dtype).itemsize) <= HEAP_BYTES:
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile() as file:
        # Writing claims the space, so a full disk raises here. A write to a sparse map would kill the process instead.
        file.writelines(itertools.repeat(bytes(_ZEROS), -(-size // _ZEROS)))
        file.flush()
        return np.frombuffer(mmap.mmap(file.fileno(), size), dtype).reshape(shape)
