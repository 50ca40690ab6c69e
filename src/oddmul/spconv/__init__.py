"""A stand-in for the spconv package: `import oddmul.spconv.pytorch as spconv`, or call `install()` first."""

import importlib
import importlib.util
import pkgutil
import sys
import types

from oddmul.spconv import constants, core, tensorview, utils
from oddmul.spconv.core import ConvAlgo

__version__ = "2.3.8"  # the release that this follows, since models choose their code by it
SPCONV_VERSION_NUMBERS = [int(part) for part in __version__.split(".")]
__all__ = ["ConvAlgo", "constants", "core", "install", "utils"]


def install() -> None:
    """Make `import spconv` give this package from now on, in this process; and `cumm.tensorview`, if it is missing."""
    package = sys.modules[__name__]
    if (sys.modules.get("spconv") or package) is not package:
        raise RuntimeError("spconv has been imported already; call oddmul.spconv.install() before importing the model")
    names = [__name__, *(module.name for module in pkgutil.walk_packages(__path__, f"{__name__}."))]
    sys.modules.update({name.removeprefix("oddmul."): importlib.import_module(name) for name in names})
    if sys.modules.get("cumm") is None and importlib.util.find_spec("cumm") is None:
        cumm = types.ModuleType("cumm")
        vars(cumm).update(tensorview=tensorview, __path__=[], __spec__=importlib.util.spec_from_loader("cumm", None))
        sys.modules.update({"cumm": cumm, "cumm.tensorview": tensorview})
