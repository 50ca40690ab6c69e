"""What the user asks of a tiled model, checked."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from oddmul.tiling import whole_number

MAX_NODES = 200_000  # about ten seconds to write


@dataclass
class Limits:
    """The keywords of `plan`, `tile` and `tile_file`."""

    max_m: int | None = None
    max_n: int | None = None
    max_k: int | None = None
    max_bytes: int | None = None
    align_m: int = 1
    align_n: int = 1
    align_k: int = 1
    max_fan_in: int | None = None
    max_nodes: int = MAX_NODES
    dims: Mapping[str, int] = field(default_factory=dict)
    nodes: Iterable[str] | None = None

    def largest(self, letter: str) -> int | None:
        return getattr(self, f"max_{letter}")

    def alignment(self, letter: str) -> int:
        return getattr(self, f"align_{letter}")


def read(keywords: Mapping[str, Any]) -> Limits:
    """None stands for the default."""
    names = [entry.name for entry in fields(Limits)]
    checked: dict[str, Any] = {}
    for name, x in keywords.items():
        if name not in names:
            raise TypeError(f"there is no limit called {name}; choose from {', '.join(names)}")
        if x is None:
            continue
        if name == "dims":
            if not isinstance(x, Mapping):
                raise TypeError(f'dims is {x!r}; pass sizes by name, such as {{"batch": 1}}')
            checked[name] = {key: whole_number(size, f"dims[{key!r}]", 0) for key, size in x.items()}
            if max(x.values(), default=0) >= 2**63:
                raise ValueError(f"dims is {dict(x)}; ONNX holds sizes below 2**63")
        elif name == "nodes":
            checked[name] = list(x) if isinstance(x, Iterable) and not isinstance(x, str) else [x]
            if not all(isinstance(pattern, str) for pattern in checked[name]):
                raise TypeError(f'nodes is {x!r}; pass names or patterns, such as ["/decoder/*"]')
        else:
            checked[name] = whole_number(x, name, 2 if name == "max_fan_in" else 1)
    return Limits(**checked)
