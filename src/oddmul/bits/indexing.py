"""NumPy's indexing, on packed bits."""

import operator
import sys
from typing import Any

import numpy as np

from oddmul import arrays
from oddmul.bits import backends
from oddmul.packed import Packed

# A range, or positions that live where the bits do. With no dimensions they pick one row or column, and drop the axis.
Selection = Any


def _library(bits: Packed) -> Any:
    return sys.modules["torch"] if bits.device else np


def _selection(bits: Packed, key: Any, size: int, axis: int) -> Selection:
    if isinstance(key, slice):
        return range(size)[key]
    if key is None or key is Ellipsis or isinstance(key, bool):
        raise IndexError(f"a BitMatrix cannot be indexed with {key} here")
    library = _library(bits)
    if bits.device and arrays.on_gpu(key):
        arrays.gpu_of(matrix=bits.words, index=key)
        picks, kind = key, arrays.dtype_of(key, "an index").kind
        picks = picks.long() if kind in "iu" else picks
    else:
        picks = np.asarray(operator.index(key)) if isinstance(key, int) else arrays.to_numpy(key, "an index")
        kind = picks.dtype.kind
    on_host = isinstance(picks, np.ndarray)
    if kind == "b":
        if picks.shape != (size,):
            raise IndexError(f"a mask of shape {tuple(picks.shape)} does not fit axis {axis}, which has size {size}")
        return library.asarray(np.flatnonzero(picks) if on_host else picks.argwhere()[:, 0], device=bits.device)
    if 0 not in picks.shape and kind not in "iu":
        raise IndexError(f"an index has dtype {picks.dtype}; use integers, slices or boolean masks")
    if (outside := (picks >= size) | (picks < -size)).any():
        raise IndexError(f"index {picks[outside][0]} is out of bounds for axis {axis}, which has size {size}")
    picks = picks.astype(np.intp) if on_host else picks.long()
    return library.asarray(picks % max(size, 1), device=bits.device)


def _bits_at(bits: Packed, rows: Any, columns: Any) -> Any:
    """Booleans at these places, which broadcast."""
    library, size = _library(bits), 8 * bits.words.itemsize
    lines, places = (columns, rows) if bits.transposed else (rows, columns)
    shift = size - 1 - places % size if bits.big else places % size
    ones = bits.words[lines, places // size] >> library.asarray(shift, dtype=library.uint8, device=bits.device) & 1
    return library.asarray(ones != (shift == 7) if bits.flipped else ones != 0, device=bits.device)


def _listed(bits: Packed, picks: Selection) -> Any:
    if not isinstance(picks, range):
        return picks.reshape(-1)
    return picks.start + picks.step * _library(bits).arange(len(picks), device=bits.device)


def _take_rows(bits: Packed, picks: Selection) -> Packed:
    """A view where that is possible."""
    if not bits.transposed:
        if isinstance(picks, range) and (picks.step > 0 or not bits.device):  # no tensor runs backward
            stop = picks.stop if picks.stop >= 0 else None
            return bits._replace(words=bits.words[picks.start : stop : picks.step] if picks else bits.words[:0])
        return bits._replace(words=bits.words[_listed(bits, picks)])
    if isinstance(picks, range) and picks.step == 1 and picks:
        skipped = picks.start % (8 * bits.words.itemsize)
        span = bits.rows(picks.start - skipped, picks.stop)
        return backends.by_rows(span).rows(skipped, skipped + len(picks)) if skipped else span
    picks = _listed(bits, picks)
    if 64 * len(picks) > bits.bits:
        return _take_rows(backends.by_rows(bits), picks)
    return _pack(_bits_at(bits, picks[:, None], _listed(bits, range(len(bits.words)))))


def _pack(ones: Any) -> Packed:
    return backends.packing(ones).pack(ones, "bits")


def select(bits: Packed, ndim: int, key: Any) -> tuple[Packed, int] | int:
    """The bits that `key` names and their number of dimensions, or one bit."""
    keys = list(key) if isinstance(key, tuple) else [key]
    gap = next((i for i, each in enumerate(keys) if each is Ellipsis), len(keys))
    given = len(keys) - (gap < len(keys))
    if given > ndim:
        raise IndexError(f"{given} indices are too many for a BitMatrix with ndim {ndim}")
    keys[gap : gap + 1] = [slice(None)] * (ndim - given)
    keys = [0] * (2 - ndim) + keys
    rows, columns = (
        _selection(bits, each, size, axis + ndim - 2) for axis, (each, size) in enumerate(zip(keys, bits.shape))
    )
    ranks = [1 if isinstance(picks, range) else picks.ndim for picks in (rows, columns)]
    if not (isinstance(rows, range) or isinstance(columns, range)):
        if ranks == [2, 2] and rows.shape[1] == columns.shape[0] == 1:  # as np.ix_ gives
            ranks = [1, 1]
        elif max(ranks) <= 2:
            ones = _bits_at(bits, rows, columns)
            return (_pack(_library(bits).atleast_2d(ones)), ones.ndim) if ones.ndim else int(ones)
    if sum(ranks) > 2 or max(ranks) > 1:
        raise IndexError("a BitMatrix has at most two dimensions; index it with vectors, or with np.ix_")
    if bits.transposed:  # whole lines first, which is cheap
        result = _take_rows(_take_rows(bits.T, columns).T, rows)
    else:
        result = _take_rows(_take_rows(bits, rows).T, columns).T
    return result.T if ranks == [1, 0] else result, sum(ranks)
