"""Importing, the kernel cache, threads, progress and memory."""

import os
import subprocess
import sys
import textwrap
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from holding import counts, same

import oddmul as om
from oddmul.cpu import compile, target, threads
from oddmul.cpu.staging import function
from oddmul.semiring import MIN_PLUS


def python(script, **environment):
    command = [sys.executable, "-c", "import numpy as np, oddmul as om\n" + textwrap.dedent(script)]
    done = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_importing_is_light():
    script = """
        import sys, threading
        heavy = {"torch", "triton", "onnx", "dask", "scipy", "rich"} & set(sys.modules)
        print(heavy, om.cpu.compile._kernels, threading.active_count())
    """
    assert python(script) == "set() {} 1"


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """An empty cache, and a list that grows whenever LLVM has to work."""
    monkeypatch.setenv("ODDMUL_CACHE_DIR", str(tmp_path / "cache"))
    calls, optimised = [], compile.optimised
    monkeypatch.setattr(compile, "optimised", lambda *arguments: calls.append(1) or optimised(*arguments))
    return calls


def answer(addend, machine=None):
    """Load a kernel afresh, as a new process would. Its name and parameters never change."""
    code = compile.Kernel(machine or target.current(), lambda: function().task + addend)
    return code.call(None, 100, None)


def test_the_cache_is_used_and_is_never_stale(compilations):
    assert [answer(1), answer(1), len(compilations)] == [101, 101, 1]
    assert [answer(2), answer(1), len(compilations)] == [102, 101, 2]
    other = target.on_this_machine("plain" if target.current().name != "plain" else "avx2")
    assert answer(1, other) == 101


def test_a_damaged_cache_is_mended(compilations):
    answer(2)
    (other,) = compile.cache_folder().iterdir()
    answer(1)
    (entry,) = set(compile.cache_folder().iterdir()) - {other}
    good = entry.read_bytes()
    for damaged in b"", good[:100], good[:200] + bytes([good[200] ^ 1]) + good[201:], other.read_bytes():
        entry.write_bytes(damaged)
        assert answer(1) == 101
        assert entry.read_bytes() == good


def test_a_cache_that_cannot_be_written(compilations):
    compile.cache_folder().write_text("a file is in the way")
    assert [answer(1), answer(1), len(compilations)] == [101, 101, 2]


def test_processes_fill_one_cache_together(tmp_path):
    script = "print(om.binary.hamming(np.eye(70), np.eye(70)).sum())"
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: python(script, ODDMUL_CACHE_DIR=str(tmp_path)), range(4))) == {"9660"}
    assert {path.suffix for path in tmp_path.iterdir()} == {".kernel"}


def test_many_callers_at_once(rng):
    def check(a):
        for _ in range(10):
            same(om.gf2.matmul(a, a), counts(a, a) % 2)
            same(om.binary.hamming(a, a), 2 * counts(a, ~a.T) + a.sum(1) - a.sum(1)[:, None])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, [rng.random((n, n)) < 0.5 for n in range(300, 380, 10)]))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("hold", ["np.asarray", "__import__('torch').from_numpy"])
def test_fork_and_exit_after_use(hold):
    script = f"""
        import atexit, os
        a = {hold}(np.ones((400, 400), np.float32))
        def total():
            print(int(np.asarray(om.semiring.matmul(a, a, om.semiring.MIN_PLUS)).sum()), flush=True)
        total()
        if os.fork() == 0:
            total()
            os._exit(0)
        os.wait()
        atexit.register(total)
    """
    assert python(script, ODDMUL_NUM_THREADS="2").split() == ["320000"] * 3


def test_an_interrupt_stops_the_work_and_leaves_the_library_usable():
    def interrupt(amount):
        raise KeyboardInterrupt

    a, out = np.broadcast_to(np.float32(1), (6000, 6000)), np.zeros((6000, 6000), np.float32)
    with pytest.raises(KeyboardInterrupt), threads.settings(interrupt, False):
        om.semiring.matmul(a, a, MIN_PLUS, out=out)
    written = np.count_nonzero(out)
    same(om.semiring.matmul(a[:300, :300], a[:300, :300], MIN_PLUS), np.full((300, 300), 2))
    assert 0 < written == np.count_nonzero(out) < out.size


def test_progress_adds_up(capsys, rng):
    a = rng.random((600, 600)) < 0.5
    for product in (
        om.binary.hamming,
        om.gf2.matmul,
        lambda x, y, **o: om.semiring.matmul(1.0 * x, 1.0 * y, MIN_PLUS, **o),
    ):
        reports = []
        with threads.settings(reports.append, False):
            expected = product(a, a)
        assert sum(reports) == pytest.approx(600**3)
        same(product(a, a, progress=True), np.asarray(expected))
        printed = capsys.readouterr()
        assert not printed.out
        assert "100%" in printed.err


def test_the_thread_count():
    om.set_num_threads(np.int64(5))
    assert om.get_num_threads() == 5
    for bad, error in (0, ValueError), (1.5, TypeError), (True, TypeError):
        with pytest.raises(error, match="n is"):
            om.set_num_threads(bad)
    assert python("print(om.get_num_threads())", ODDMUL_NUM_THREADS="", OMP_NUM_THREADS="7,2") == "7"
    assert python("print(om.get_num_threads())", ODDMUL_NUM_THREADS="3", OMP_NUM_THREADS="7") == "3"


def test_operands_are_never_copied_whole():
    numbers = np.broadcast_to(np.float64(1), (200, 100_000))
    bits = om.BitMatrix.from_packed(np.broadcast_to(np.int8(3), (500, 200_000)), bitorder="big", offset=128)
    calls = (
        lambda: om.semiring.matmul(numbers[:20], numbers.T, MIN_PLUS),
        lambda: om.binary.hamming(bits[:20], bits),
        lambda: om.binary.matmul(bits[:20], bits.T),
        lambda: om.gf2.matmul(bits[:300], bits.T),
    )
    for call in calls:
        call()
        tracemalloc.start()
        call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 30e6
