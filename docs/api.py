"""Write api.md from the docstrings: `python docs/api.py`."""

import importlib
import inspect
import re
import textwrap
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
MODULES = "binary", "boolean", "gf2", "semiring", "reduce", "sparse", "nn", "nn.sparse", "tiling", "onnx", "dask"


def signature(value):
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values() if p.name != "self"
    ]
    return str(inspect.Signature(parameters))


def text(value):
    """A docstring, with its `Args:` as a list."""
    before, _, rest = inspect.cleandoc(value.__doc__).partition("Args:\n")
    arguments, _, after = rest.partition("\n\n")
    listed = re.sub(r"^(\S.*?):", r"- `\1`:", textwrap.dedent(arguments), flags=re.M)
    return "\n\n".join(part.strip() for part in (before, listed, after) if part)


def entries(name, value, level="###"):
    if isinstance(value, property):
        yield from [f"{level} `{name}`", text(value)] if value.__doc__ else []
    elif callable(value) and value.__doc__:
        yield from (f"{level} `{name}{signature(value)}`", text(value))
        for member in vars(value) if inspect.isclass(value) and not issubclass(value, tuple) else ():
            if not member.startswith("_"):
                yield from entries(f"{name}.{member}", getattr(value, member), "####")


def page():
    parts = [
        "# Reference",
        "This page is made from the docstrings. For the spconv drop-in, see [its own page](spconv.md).",
    ]
    for path in "oddmul", *(f"oddmul.{name}" for name in MODULES):
        module = importlib.import_module(path)
        parts += [f"## {path}", text(module)]
        for name in module.__all__:
            parts += entries(name, getattr(module, name))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
