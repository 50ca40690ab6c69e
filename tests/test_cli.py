import os
import subprocess
import sys

import numpy as np
import pytest

import oddmul as om
from oddmul import demo


def oddmul(*arguments, **environment):
    command, environment = [sys.executable, "-m", "oddmul", *arguments], {**os.environ, **environment}
    return subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")


def test_info(tmp_path):
    folder = str(tmp_path / "[bold]cache")
    done = oddmul(
        "info", ODDMUL_TARGET="plain", ODDMUL_NUM_THREADS="5", ODDMUL_CACHE_DIR=folder, PYTHONIOENCODING="ascii"
    )
    facts = {line[:23].strip(): line[23:] for line in done.stdout.splitlines()}
    assert (facts["Kernels"][:6], facts["Threads"], facts["Cache"]) == ("plain:", "5", f"{folder} (0 kernels)")


@pytest.mark.parametrize("name", ["ODDMUL_TARGET", "ODDMUL_NUM_THREADS"])
def test_a_bad_setting_gets_one_line(name):
    done = oddmul("info", **{name: "many"})
    assert done.returncode == 1
    assert done.stderr.startswith(f"oddmul: {name} is 'many'")
    assert done.stderr.count("\n") == 1


def test_demo():
    done = oddmul("demo", COLUMNS="100")
    assert done.returncode == 0, done.stderr
    for answer in "1000 of 1000 found", "0 rows not orthogonal", "25 of 25 errors seen", "semiring.matmul":
        assert answer in done.stdout


def test_the_demo_notices_a_wrong_result(monkeypatch):
    monkeypatch.setattr(om.binary, "hamming", lambda x, y: np.zeros((len(x), len(y))))
    with pytest.raises(RuntimeError, match="disagree"):
        next(demo.run())
