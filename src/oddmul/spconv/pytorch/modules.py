"""The base of modules that take sparse tensors, the container that mixes them with plain ones, and small wrappers."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from oddmul.spconv.pytorch.core import SparseConvTensor


class SparseModule(nn.Module):
    """`SparseSequential` hands its subclasses the whole tensor, and other modules only the features."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name, self._sparse_unique_name = name, ""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # Here and not in the layers, because mmdetection3d replaces this method with a conversion of its own.
        self._convert_checkpoint(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _convert_checkpoint(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Bring this module's entries into its own layout."""


def is_spconv_module(module: nn.Module) -> bool:
    return isinstance(module, SparseModule | _OnFeatures)


def assign_name_for_sparse_modules(module: nn.Module) -> None:
    for name, child in module.named_modules():
        if isinstance(child, SparseModule):
            child._sparse_unique_name = name


class SparseSequential(SparseModule):
    """Takes modules in order, as one dictionary, or by keyword. Plain modules are skipped when there are no rows."""

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        named = args[0].items() if len(args) == 1 and isinstance(args[0], Mapping) else enumerate(args)
        for name, module in *named, *kwargs.items():
            self.add(module, str(name))

    def add(self, module: nn.Module, name: str | None = None) -> None:
        name = str(len(self)) if name is None else name
        if name in self._modules:
            raise ValueError(f"name is {name!r}, which is taken; pass another")
        self.add_module(name, module)

    def __getitem__(self, index: int) -> nn.Module:
        return list(self)[index]

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self._modules.values())

    def __len__(self) -> int:
        return len(self._modules)

    def forward(self, input: Any) -> Any:
        for module in self:
            if is_spconv_module(module) or not isinstance(input, SparseConvTensor):
                input = module(input)
            elif input.features.shape[0]:
                input = input.replace_feature(module(input.features))
        return input


class _OnFeatures(nn.Module):
    """Put before a plain module among the bases, it lets that module take sparse tensors too."""

    def forward(self, input: Any) -> Any:
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(super().forward(input.features))
        return super().forward(input)


class SparseBatchNorm(_OnFeatures, nn.BatchNorm1d):
    pass


class SparseSyncBatchNorm(_OnFeatures, nn.SyncBatchNorm):
    pass


class SparseReLU(_OnFeatures, nn.ReLU):
    pass


class SparseIdentity(_OnFeatures, nn.Identity):
    pass


class ToDense(SparseModule):
    def forward(self, x: SparseConvTensor) -> Tensor:
        return x.dense()


class RemoveGrid(SparseModule):
    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        x.grid = None
        return x
