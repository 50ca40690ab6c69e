"""The module that passes its input on."""

from torch.nn import Identity

__all__ = ["Identity"]
