"""Checked copies of tensors' indices, each of which keeps the rulebooks that were built on it.

Models assign `.indices` and edit it in place, so a layer trusts a copy only after comparing the two.
"""

from __future__ import annotations

from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch

from oddmul import cpu
from oddmul.sparse import Rulebook
from oddmul.sparse.checks import integers
from oddmul.sparse.rulebook import CheckedSites

_SAMPLES = 64  # rows that tell most sets of sites apart


class Geometry(NamedTuple):
    """All that a rulebook depends on, apart from the sites."""

    kind: str  # the method of `Rulebook` that builds it
    kernel_size: tuple[int, ...]
    dilation: tuple[int, ...]
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    output_padding: tuple[int, ...] = ()


class Sites:
    """It lives as long as a tensor refers to it, and is found again by any tensor with equal indices."""

    _living: WeakValueDictionary[tuple, Sites] = WeakValueDictionary()  # noqa: RUF012

    def __init__(self, array: np.ndarray, shape: tuple[int, ...], batch_size: int) -> None:
        self.array, self.shape, self.batch_size = array, shape, batch_size
        self._built: dict[Geometry, tuple[Rulebook, Sites | None]] = {}  # None for itself, which would be a cycle
        self._living.setdefault(_summary(array, shape, batch_size), self)

    @staticmethod
    def of(tensor: Any) -> Sites:
        given = integers(tensor.indices, "indices"), tuple(map(int, tensor.spatial_shape)), int(tensor.batch_size)
        if not (tensor._sites and tensor._sites._equals(*given)):
            _require_within(*given)
            known = Sites._living.get(_summary(*given))
            tensor._sites = known if known and known._equals(*given) else Sites(given[0].copy(), *given[1:])
        return tensor._sites

    def _equals(self, array: np.ndarray, shape: tuple[int, ...], batch_size: int) -> bool:
        return (self.shape, self.batch_size) == (shape, batch_size) and np.array_equal(self.array, array)

    def indices(self) -> torch.Tensor:
        """A copy for a tensor to own."""
        return torch.from_numpy(self.array.copy())

    def rulebook(self, geometry: Geometry) -> tuple[Rulebook, Sites]:
        """And the sites of its outputs."""
        if geometry not in self._built:
            with cpu.running(tensors=True):
                self._built[geometry] = self._build(geometry)
        rulebook, outputs = self._built[geometry]
        return rulebook, outputs or self

    def _build(self, geometry: Geometry) -> tuple[Rulebook, Sites | None]:
        if geometry.kind == "submanifold":
            return Rulebook.submanifold(self.array, geometry.kernel_size, geometry.dilation), None
        arguments = self.array, geometry.kernel_size, geometry.stride, geometry.padding, geometry.dilation
        if geometry.kind == "strided":
            rulebook = Rulebook.strided(*arguments, shape=self.shape)
        else:
            rulebook = Rulebook.transposed(*arguments, shape=self.shape, output_padding=geometry.output_padding)
        assert rulebook.shape is not None
        narrow = max(self.batch_size, *rulebook.shape) <= 2**31
        array = rulebook.sites.astype(np.int32 if narrow else np.int64, copy=False)
        return rulebook, Sites(array, rulebook.shape, self.batch_size)


def _require_within(array: np.ndarray, shape: tuple[int, ...], batch_size: int) -> None:
    if array.ndim != 2 or array.shape[1] != 1 + len(shape):
        raise ValueError(f"indices has shape {array.shape}; pass rows of a batch number and {len(shape)} coordinates")
    low, high = CheckedSites(array).extent
    if len(array) and (min(low) < 0 or any(top >= size for top, size in zip(high, (batch_size, *shape)))):
        raise ValueError(
            f"indices run from {low} to {high}; pass indices within batch_size {batch_size} "
            f"and spatial_shape {list(shape)}"
        )


def _summary(array: np.ndarray, shape: tuple[int, ...], batch_size: int) -> tuple:
    return len(array), shape, batch_size, array[:: 1 + len(array) // _SAMPLES].astype(np.int64).tobytes()


class IndiceData(NamedTuple):
    """What an `indice_key` stands for in a tensor's `indice_dict`."""

    geometry: Geometry
    rulebook: Rulebook
    inputs: Sites
    outputs: Sites

    @property
    def indices(self) -> torch.Tensor:
        return self.inputs.indices()

    @property
    def out_indices(self) -> torch.Tensor:
        return self.outputs.indices()

    @property
    def spatial_shape(self) -> list[int]:
        return list(self.inputs.shape)

    @property
    def out_spatial_shape(self) -> list[int]:
        return list(self.outputs.shape)
