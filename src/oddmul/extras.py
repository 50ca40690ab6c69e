"""Optional dependencies."""

import importlib.util


def require(extra: str, *modules: str) -> None:
    """Name the extra to install if one of its modules is missing. By default it has one, of the same name."""
    for module in modules or (extra,):
        if importlib.util.find_spec(module) is None:
            raise ModuleNotFoundError(
                f'this part of oddmul needs {module}; in a clone of oddmul, run: pip install ".[{extra}]"', name=module
            )
