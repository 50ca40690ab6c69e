import os
from pathlib import Path

import numpy as np
import pytest
from holding import families

import oddmul as om
from oddmul.cpu import target as targets
from oddmul.cpu import threads


def pytest_configure(config):
    os.environ.setdefault("ODDMUL_CACHE_DIR", str(Path(config.rootpath, ".pytest_cache", "kernels")))
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path(config.rootpath, ".pytest_cache", "triton")))
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(params=families())
def family(request, monkeypatch):
    """Run with each family's kernels. Instructions that this machine lacks take their portable forms."""
    chosen = targets.on_this_machine(request.param)
    monkeypatch.setattr(targets, "current", lambda: chosen)
    return chosen


@pytest.fixture
def rng():
    return np.random.default_rng(2027)


@pytest.fixture(autouse=True)
def three_eager_threads(monkeypatch):
    """Cut even small products into tasks, so that the seams between them are tested."""
    monkeypatch.setattr(threads, "SHARE_FROM", 5e-6)
    monkeypatch.setattr(threads, "_chosen", None)
    om.set_num_threads(3)
