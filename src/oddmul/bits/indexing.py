"""NumPy's indexing, on packed bits."""

import operator
from typing import Any

import numpy as np

from oddmul import arrays
from oddmul.cpu import packing
from oddmul.packed import Packed

Selection = range | np.ndarray  # an array of no dimensions picks one row or column, and drops the axis


def _selection(key: Any, size: int, axis: int) -> Selection:
    if isinstance(key, slice):
        return range(size)[key]
    if key is None or isinstance(key, bool):
        raise IndexError(f"a BitMatrix cannot be indexed with {key}")
    picks = np.asarray(operator.index(key)) if isinstance(key, int) else arrays.to_numpy(key, "an index")
    if picks.dtype == bool:
        if picks.shape != (size,):
            raise IndexError(f"a mask of shape {picks.shape} does not fit axis {axis}, which has size {size}")
        return np.flatnonzero(picks)
    if picks.size and picks.dtype.kind not in "iu":
        raise IndexError(f"an index has dtype {picks.dtype}; use integers, slices or boolean masks")
    if (outside := (picks >= size) | (picks < -size)).any():
        raise IndexError(f"index {picks[outside][0]} is out of bounds for axis {axis}, which has size {size}")
    return np.asarray(picks.astype(np.intp) % max(size, 1))


def _bits_at(bits: Packed, rows: Any, columns: Any) -> np.ndarray:
    """Zeros and ones at these places, which broadcast."""
    lines, places = (columns, rows) if bits.transposed else (rows, columns)
    size = 8 * bits.words.itemsize
    shift = size - 1 - places % size if bits.big else places % size
    ones = bits.words[lines, places // size] >> np.asarray(shift, np.uint8) & 1
    return np.asarray(ones != (shift == 7) if bits.flipped else ones != 0)


def _take_rows(bits: Packed, picks: Selection) -> Packed:
    """A view where that is possible."""
    if not bits.transposed:
        if isinstance(picks, range):
            stop = picks.stop if picks.stop >= 0 else None
            return bits._replace(words=bits.words[picks.start : stop : picks.step] if picks else bits.words[:0])
        return bits._replace(words=bits.words[picks.reshape(-1)])
    if isinstance(picks, range) and picks.step == 1 and picks:
        skipped = picks.start % (8 * bits.words.itemsize)
        span = bits.rows(picks.start - skipped, picks.stop)
        return packing.by_rows(span).rows(skipped, skipped + len(picks)) if skipped else span
    picks = np.arange(picks.start, picks.stop, picks.step) if isinstance(picks, range) else picks.reshape(-1)
    if 64 * len(picks) > bits.bits:
        return _take_rows(packing.by_rows(bits), picks)
    return _pack(_bits_at(bits, picks[:, None], np.arange(len(bits.words))))


def _pack(ones: np.ndarray) -> Packed:
    packed = packing.pack(ones, "bits")
    assert packed is not None
    return packed


def select(bits: Packed, ndim: int, key: Any) -> tuple[Packed, int] | int:
    """The bits that `key` names and their number of dimensions, or one bit."""
    keys = list(key) if isinstance(key, tuple) else [key]
    gap = next((i for i, each in enumerate(keys) if each is Ellipsis), len(keys))
    given = len(keys) - (gap < len(keys))
    if given > ndim:
        raise IndexError(f"{given} indices are too many for a BitMatrix with ndim {ndim}")
    keys[gap : gap + 1] = [slice(None)] * (ndim - given)
    keys = [0] * (2 - ndim) + keys
    rows, columns = (_selection(each, size, axis + ndim - 2) for axis, (each, size) in enumerate(zip(keys, bits.shape)))
    ranks = [1 if isinstance(picks, range) else picks.ndim for picks in (rows, columns)]
    if isinstance(rows, np.ndarray) and isinstance(columns, np.ndarray):
        if ranks == [2, 2] and rows.shape[1] == columns.shape[0] == 1:  # as np.ix_ gives
            ranks = [1, 1]
        elif max(ranks) <= 2:
            ones = _bits_at(bits, rows, columns)
            return (_pack(np.atleast_2d(ones)), ones.ndim) if ones.ndim else int(ones)
    if sum(ranks) > 2 or max(ranks) > 1:
        raise IndexError("a BitMatrix has at most two dimensions; index it with vectors, or with np.ix_")
    if bits.transposed:  # whole lines first, which is cheap
        result = _take_rows(_take_rows(bits.T, columns).T, rows)
    else:
        result = _take_rows(_take_rows(bits, rows).T, columns).T
    return result.T if ranks == [1, 0] else result, sum(ranks)
