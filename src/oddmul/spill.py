"""The user's data may be in a file larger than memory: room for arrays that grow with it, and where it overlaps."""

import itertools
import math
import mmap
import os
import tempfile
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

HEAP_BYTES = 1 << 24
_ZEROS = 1 << 16


def _mapping(array: Any) -> Any:
    """The array or view that lies directly on the memory map behind this one, if there is a map."""
    while isinstance(array, np.ndarray | memoryview):
        owner = array.base if isinstance(array, np.ndarray) else array.obj
        if isinstance(owner, mmap.mmap):
            return array
        array = owner
    return None


def _in_file(array: np.ndarray) -> tuple[os.stat_result, int, int] | None:
    """For part of a `np.memmap`, its file, and where in that it starts and stops."""
    if isinstance(whole := _mapping(array), np.memmap) and whole.filename:
        with suppress(OSError):  # the file may have lost its name
            start, stop = (edge - whole.ctypes.data + whole.offset for edge in byte_bounds(array))
            return os.stat(whole.filename), start, stop
    return None


def may_share_memory(x: np.ndarray, y: np.ndarray) -> bool:
    """As NumPy's, which does not see that two maps of one file do."""
    if np.may_share_memory(x, y):
        return True
    if x.base is not None and (first := _in_file(x)) and (second := _in_file(y)):
        return os.path.samestat(first[0], second[0]) and first[1] < second[2] and second[1] < first[2]
    return False


def empty(shape: tuple[int, ...], dtype: Any, source: np.ndarray | None) -> np.ndarray:
    """As `np.empty`. But if the array is large and `source` is a memory map, it maps a temporary file too."""
    if _mapping(source) is None or (size := math.prod(shape) * np.dtype(dtype).itemsize) <= HEAP_BYTES:
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile() as file:
        # Writing claims the space, so a full disk raises here. A write to a sparse map would kill the process instead.
        file.writelines(itertools.repeat(bytes(_ZEROS), -(-size // _ZEROS)))
        file.flush()
        return np.frombuffer(mmap.mmap(file.fileno(), size), dtype).reshape(shape)
