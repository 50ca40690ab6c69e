import os
from pathlib import Path

import numpy as np
import pytest
from holding import families

import oddmul as om
from oddmul.cpu import compile, threads
from oddmul.cpu import target as targets

COMPILED = set()


def pytest_configure(config):
    os.environ.setdefault("ODDMUL_CACHE_DIR", str(Path(config.rootpath, ".pytest_cache", "kernels")))
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path(config.rootpath, ".pytest_cache", "triton")))
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(params=families())
def family(request, monkeypatch):
    """Run with each family's kernels. Instructions that this machine lacks take their portable forms.

    So afterwards, one kernel of each kind is also compiled with those instructions.
    """
    chosen, real = targets.on_this_machine(request.param), targets.FAMILIES[request.param]
    monkeypatch.setattr(targets, "current", lambda: chosen)
    yield chosen
    for where, body, *parameters in list(compile._kernels):
        kind = real.name, body, *(x for x in parameters if isinstance(x, type))
        ours = str(body.__module__).startswith("oddmul.")  # a kernel from the docs cannot be written twice
        if ours and where is chosen and not real.features <= chosen.features and kind not in COMPILED:
            COMPILED.add(kind)
            assert compile._cached_code(real, compile.write(real, body, *parameters)[0])


@pytest.fixture
def rng():
    return np.random.default_rng(2027)


@pytest.fixture(autouse=True)
def three_eager_threads(monkeypatch):
    """Cut even small products into tasks, so that the seams between them are tested."""
    monkeypatch.setattr(threads, "SHARE_FROM", 5e-6)
    monkeypatch.setattr(threads, "_chosen", None)
    om.set_num_threads(3)
