"""Checked copies of tensors' indices, each of which keeps the rulebooks that were built on it.

Models assign `.indices` and edit it in place, so a layer trusts a copy only after comparing the two. On a GPU that
means waiting for it. So the indices that a layer makes are not handed out, nor compared, until someone asks for them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from oddmul.arrays import on_gpu
from oddmul.sparse import Rulebook
from oddmul.sparse.checks import integers, result
from oddmul.sparse.rulebook import CheckedSites

_SAMPLES = 64  # about twice the numbers that tell most sets of sites apart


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

    def __init__(self, rows: Tensor, shape: tuple[int, ...], batch_size: int, extent: list[list[int]]) -> None:
        self.rows, self.shape, self.batch_size, self._extent = rows, shape, batch_size, extent
        self._built: dict[Geometry, tuple[Rulebook, Sites | None]] = {}  # None for itself, which would be a cycle
        self._living[_summary(rows, shape, batch_size)] = self

    @staticmethod
    def of(rows: Tensor, shape: tuple[int, ...], batch_size: int) -> Sites:
        known = Sites._living.get(_summary(rows, shape, batch_size))
        if known and known.holds(rows):
            return known
        extent = _checked_extent(rows, shape, batch_size)
        return Sites(rows.clone(), shape, batch_size, extent)

    def holds(self, rows: Tensor) -> bool:
        return rows is self.rows or (rows.device == self.rows.device and torch.equal(self.rows, rows))

    def indices(self) -> Tensor:
        """A copy for a tensor to own."""
        return self.rows.clone()

    def rulebook(self, geometry: Geometry) -> tuple[Rulebook, Sites]:
        """And the sites of its outputs."""
        if geometry not in self._built:
            self._built[geometry] = self._build(geometry)
        rulebook, outputs = self._built[geometry]
        return rulebook, outputs or self

    def _build(self, geometry: Geometry) -> tuple[Rulebook, Sites | None]:
        sites = CheckedSites(self.rows, extent=self._extent)
        if geometry.kind == "submanifold":
            return Rulebook.submanifold(sites, geometry.kernel_size, geometry.dilation), None
        arguments = sites, geometry.kernel_size, geometry.stride, geometry.padding, geometry.dilation
        if geometry.kind == "strided":
            rulebook = Rulebook.strided(*arguments, shape=self.shape)
        else:
            rulebook = Rulebook.transposed(*arguments, shape=self.shape, output_padding=geometry.output_padding)
        assert rulebook.shape is not None
        sizes = self.batch_size, *rulebook.shape
        rows = rulebook.sites.to(torch.int32 if max(sizes) <= 2**31 else torch.int64)
        extent = [[0] * len(sizes), [max(size - 1, 0) for size in sizes]]
        return rulebook, Sites(rows, rulebook.shape, self.batch_size, extent)


@dataclass(eq=False)
class Indices:
    """What the tensors that have the same `.indices` share."""

    given: Any  # None until someone asks for it
    sites: Sites | None  # what it held when a layer last looked

    def get(self) -> Tensor:
        if self.given is None and self.sites:
            self.given = self.sites.indices()
        return self.given

    def checked(self, shape: tuple[int, ...], batch_size: int) -> Sites:
        sites = self.sites
        rows = sites.rows if sites and self.given is None else result(integers(self.given, "indices"), True)
        if not (sites and (sites.shape, sites.batch_size) == (shape, batch_size) and sites.holds(rows)):
            self.sites = sites = Sites.of(rows, shape, batch_size)
        return sites


def _checked_extent(rows: Tensor, shape: tuple[int, ...], batch_size: int) -> list[list[int]]:
    if rows.ndim != 2 or rows.shape[1] != 1 + len(shape):
        found = tuple(rows.shape)
        raise ValueError(f"indices has shape {found}; pass rows of a batch number and {len(shape)} coordinates")
    low, high = extent = CheckedSites(rows).extent
    if len(rows) and (min(low) < 0 or any(top >= size for top, size in zip(high, (batch_size, *shape)))):
        raise ValueError(
            f"indices run from {low} to {high}; pass indices within batch_size {batch_size} "
            f"and spatial_shape {list(shape)}"
        )
    return extent


def _summary(rows: Tensor, shape: tuple[int, ...], batch_size: int) -> tuple:
    """What equal sites have in common. Work that is queued on one of a GPU's streams is not ready for another."""
    if on_gpu(rows):
        return rows.shape, shape, batch_size, torch.get_device_module(rows.device).current_stream(rows.device)
    sample = rows.numpy().ravel()[:: 1 + 2 * (rows.numel() // _SAMPLES)]
    return rows.shape, shape, batch_size, *sample.tolist()


class IndiceData(NamedTuple):
    """What an `indice_key` stands for in a tensor's `indice_dict`."""

    geometry: Geometry
    rulebook: Rulebook
    inputs: Sites
    outputs: Sites

    @property
    def indices(self) -> Tensor:
        return self.inputs.indices()

    @property
    def out_indices(self) -> Tensor:
        return self.outputs.indices()

    @property
    def spatial_shape(self) -> list[int]:
        return list(self.inputs.shape)

    @property
    def out_spatial_shape(self) -> list[int]:
        return list(self.outputs.shape)
