"""Modules that make or combine lists of sparse tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from oddmul.spconv.pytorch.core import SparseConvTensor, aligned_features
from oddmul.spconv.pytorch.functional import sparse_add
from oddmul.spconv.pytorch.modules import SparseModule


class ConcatTable(SparseModule):
    """Gives a list of what each of its modules makes of the input."""

    def add(self, module: torch.nn.Module) -> "ConcatTable":
        self.add_module(str(len(self._modules)), module)
        return self

    def forward(self, input: Any) -> list:
        return [module(input) for module in self._modules.values()]


class AddTable(SparseModule):
    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return input[0].replace_feature(sum(aligned_features(input)))


class AddTableMisaligned(SparseModule):
    """Adds tensors whose indices may differ."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)


class JoinTable(SparseModule):
    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return input[0].replace_feature(torch.cat(aligned_features(input), 1))
