"""From what users hold (values, signs, sparse arrays, packed buffers) to `Packed`, or a clear refusal.

Each reader also gives the number of dimensions. A vector is held as one row, and a scalar as one bit.
"""

from typing import Any, NoReturn

import numpy as np

from oddmul import arrays
from oddmul.bits import backends
from oddmul.cpu import compressed
from oddmul.packed import Compressed, Packed

_ADVICE = {
    "bits": "only 0 and 1 are bits. Pass `x % 2` or `x != 0` for counts, BitMatrix.from_signs(x) for signs, "
    "or BitMatrix.from_packed(x, bitorder=...) for packed bytes",
    "units": "only -1 and +1 are allowed here. Pass BitMatrix.from_signs(x) for the signs of numbers, BitMatrix(x) for "
    "0 and 1 standing for -1 and +1, or BitMatrix.from_packed(x, bitorder=...) for packed bytes",
    "signs": "NaN has no sign. Replace it first, with np.nan_to_num for example",
}


def _refuse(name: str, value: Any, place: Any, rule: str) -> NoReturn:
    raise ValueError(f"{name} holds {value} at {tuple(map(int, place))}; {_ADVICE[rule]}")


def _as_matrix(array: Any, name: str) -> Any:
    if array.ndim > 2:
        raise ValueError(f"{name} has shape {tuple(array.shape)}; bits come as a matrix or a vector, so reshape it")
    return array if array.ndim == 2 else array[(None,) * (2 - array.ndim)]


def read_values(values: Any, name: str, rule: str) -> tuple[Packed, int]:
    """One value an element. The rule is one of `packing.pack`'s."""
    if rule == "bits" and arrays.is_sparse(values):
        return compressed.pack(read_sparse(values, name)), values.ndim
    array = arrays.to_memory(values, name)
    require_signed(array, name, rule)
    packed = backends.packing(array).pack(_as_matrix(array, name), rule)
    return refuse(array, name, rule) if packed is None else packed, array.ndim


def require_signed(values: Any, name: str, rule: str) -> None:
    if rule != "bits" and arrays.dtype_of(values, name).kind == "b":
        raise TypeError(
            f"{name} holds booleans, which have no sign; pass BitMatrix({name}) for True as +1, False as -1"
        )


def refuse(values: Any, name: str, rule: str) -> NoReturn:
    """Say where `values` breaks the rule, as a kernel has found that it does."""
    on_host = isinstance(values, np.ndarray)
    flat = values.flat if on_host else values.flatten()
    for start in range(0, len(flat), 1 << 20):  # look for the culprit a piece at a time
        piece = flat[start : start + (1 << 20)]
        if on_host and piece.dtype == arrays.BFLOAT16:
            piece = arrays.from_bfloat16(piece)
        wide = piece if on_host else piece.double()  # torch would take -1 as the largest unsigned number
        bad = wide != wide if rule == "signs" else (wide != 1) & (wide != (0 if rule == "bits" else -1))
        if bad.any():
            first = int((bad * 1).argmax())
            _refuse(name, piece[first], np.unravel_index(start + first, tuple(values.shape)), rule)
    raise ValueError(f"{name} changed while it was being read")


def read_sparse(sparse: Any, name: str, distinct: bool = False) -> Compressed:
    """The ones of a SciPy array. Booleans may leave a place repeated, unless they must be `distinct`."""
    if sparse.ndim > 2:
        raise ValueError(f"{name} has shape {sparse.shape}; bits come as a matrix or a vector, so reshape it")
    transposed = sparse.format == "csc"
    lines = sparse if transposed else (sparse if sparse.ndim == 2 else sparse.reshape(1, sparse.shape[0])).tocsr()
    count, bits = lines.shape[:: -1 if transposed else 1]
    starts, columns, values = _native(lines.indptr), _native(lines.indices), arrays.to_numpy(lines.data, name)
    if (
        not (len(starts) == count + 1 and 0 == starts[0] <= starts[-1] <= min(len(columns), len(values)))
        or (starts[1:] < starts[:-1]).any()
        or (starts[-1] and not _are_below(columns[: starts[-1]], bits))
    ):
        raise ValueError(f"{name} has indices outside its shape {sparse.shape}; see its check_format()")
    values = values[: starts[-1]]
    if (distinct or values.dtype.kind != "b") and not lines.has_canonical_format:
        (lines := lines.copy()).sum_duplicates()  # as in toarray()
        starts, columns, values = _native(lines.indptr), _native(lines.indices), lines.data[: lines.nnz]
    if not (ones := values == values.dtype.type(1)).all():
        if (bad := ~ones & (values != 0)).any():
            entry = bad.argmax()
            place = np.searchsorted(starts, entry, "right") - 1, columns[entry]
            _refuse(name, values[entry], place[:: -1 if transposed else 1][2 - sparse.ndim :], "bits")
        starts, columns = np.append(0, ones.cumsum()).astype(starts.dtype)[starts], columns[: len(ones)][ones]
    return Compressed(starts, columns, bits, transposed)


def _native(indices: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(indices, indices.dtype.newbyteorder("="))


def _are_below(indices: np.ndarray, stop: int) -> bool:
    """And not negative, which they would be if they were the largest when read as unsigned."""
    return int(indices.view(f"u{indices.itemsize}").max()) < min(stop, np.iinfo(indices.dtype).max + 1)


def is_big(bitorder: str) -> bool:
    if not isinstance(bitorder, str) or bitorder not in ("big", "little"):
        raise ValueError(
            f'bitorder is {bitorder!r}; pass "big" if the first element is the high bit (np.packbits, '
            'sentence-transformers) or "little" if it is the low bit (FAISS, RDKit, Stim, M4RI, Larq)'
        )
    return bitorder == "big"


def read_packed(data: Any, bitorder: str, nbits: int | None, offset: int | None) -> tuple[Packed, int]:
    big = is_big(bitorder)
    if isinstance(data, list | tuple):
        raise TypeError("data is a list, which does not say how wide its words are; pass np.array(data, np.uint8)")
    array = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else arrays.to_memory(data, "data")
    dtype = arrays.dtype_of(array, "data")
    if dtype.kind not in "iu":
        raise TypeError(
            f"data has dtype {dtype}; packed bits are integers. For one value an element, use BitMatrix(data)"
        )
    if array.ndim == 0:
        raise ValueError("data is a scalar; pass a vector or a matrix of packed words")
    if dtype == np.int8 and offset not in (0, 128):
        raise ValueError(
            f"data is int8 and offset is {offset!r}. Pass offset=128 if it holds packed bytes minus 128, as "
            "sentence-transformers' `binary` does, or offset=0 if it holds the bytes themselves"
        )
    if dtype != np.int8 and offset not in (None, 0):
        raise ValueError(f"offset is {offset!r}, but data has dtype {dtype}; only int8 data has an offset")
    if isinstance(array, np.ndarray):
        words = _as_matrix(array, "data").view(f"{dtype.byteorder}u{dtype.itemsize}")
    else:  # torch can do little with its wide unsigned types
        words = _as_matrix(array, "data").view(arrays.torch_dtype(np.dtype(f"i{dtype.itemsize}".replace("i1", "u1"))))
    size = 8 * words.itemsize
    bits = size * words.shape[1] if nbits is None else arrays.to_integer(nbits, "nbits", 0)
    if bits > size * words.shape[1]:
        raise ValueError(
            f"nbits is {bits}, but a row of data holds {size * words.shape[1]} bits; pass no more than that"
        )
    return Packed(words[:, : -(-bits // size)], bits, False, big, offset == 128), array.ndim
