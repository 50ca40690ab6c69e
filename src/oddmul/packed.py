"""How a matrix of bits lies in memory. Operations and back ends both speak in these terms."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np


class Compressed(NamedTuple):
    """The places of the ones in each line, as in SciPy's CSR or, if `transposed`, CSC.

    The arrays are contiguous and native, and every index is in range. A place may be repeated.
    """

    starts: np.ndarray
    columns: np.ndarray
    bits: int
    transposed: bool = False

    @property
    def ones(self) -> int:
        return self.starts.item(-1) - self.starts.item(0)

    @property
    def shape(self) -> tuple[int, int]:
        return (self.bits, len(self.starts) - 1) if self.transposed else (len(self.starts) - 1, self.bits)

    @property
    def T(self) -> Compressed:
        return Compressed(self.starts, self.columns, self.bits, not self.transposed)

    def rows(self, start: int, stop: int) -> Compressed:
        assert not self.transposed
        return self._replace(starts=self.starts[start : stop + 1])


class Packed(NamedTuple):
    """Each row of `words` is one line of `bits` bits: a row of the matrix or, if `transposed`, a column.

    Bits past the end of a line may hold anything. Kernels never count them and never change them.
    """

    words: Any  # of any strides: an unsigned array, where more dimensions make a batch, or a tensor on a GPU
    bits: int
    transposed: bool = False
    big: bool = False  # the first bit of a word is its highest
    flipped: bool = False  # the highest bit of each byte is stored inverted, as subtracting 128 leaves it

    @staticmethod
    def empty(rows: int, columns: int, device: Any = None) -> Packed:
        if device:
            return Packed.zeros(rows, columns, device)
        words = np.empty((rows, (columns + 7) // 8), np.uint8)
        if columns % 8:
            words[:, -1] = 0
        return Packed(words, columns)

    @staticmethod
    def zeros(rows: int, columns: int, device: Any = None) -> Packed:
        library = sys.modules["torch"] if device else np
        return Packed(library.zeros((rows, (columns + 7) // 8), dtype=library.uint8, device=device), columns)

    def empty_like(self) -> Packed:
        """Of the same shape, and lying the same way."""
        return Packed.empty(len(self.words), self.bits, self.device)._replace(transposed=self.transposed)

    @property
    def device(self) -> Any:
        """The GPU that holds it, if one does."""
        return None if isinstance(self.words, np.ndarray) else self.words.device

    @property
    def shape(self) -> tuple[int, int]:
        return (self.bits, self.words.shape[-2]) if self.transposed else (self.words.shape[-2], self.bits)

    @property
    def T(self) -> Packed:
        return Packed(self.words, self.bits, not self.transposed, self.big, self.flipped)

    def rows(self, start: int, stop: int) -> Packed:
        """A view of some rows. Where that cuts lines, `start` must be the first bit of a word."""
        if not self.transposed:
            return self._replace(words=self.words[start:stop])
        size, stop = 8 * self.words.itemsize, min(stop, self.bits)
        assert start % size == 0
        return self._replace(words=self.words[:, start // size : -(-stop // size)], bits=stop - start)

    def columns(self, start: int, stop: int) -> Packed:
        return self.T.rows(start, stop).T
