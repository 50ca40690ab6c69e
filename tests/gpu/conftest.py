"""GPU tests run in Triton's interpreter, or on a real GPU if TRITON_INTERPRET is 0."""

import importlib.util
import os

import pytest

if importlib.util.find_spec("triton") is None:  # it is made for Linux only
    collect_ignore_glob = ["*"]


@pytest.fixture
def gpu(monkeypatch):
    from stand_in import Device

    yield (device := Device(monkeypatch))
    if targets := os.environ.get("ODDMUL_TEST_COMPILE"):
        device.compile(**{} if targets == "all" else {"targets": targets.split(",")})
