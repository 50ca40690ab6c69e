"""Importing, the kernel cache, threads, progress and memory."""

import mmap
import os
import subprocess
import sys
import textwrap
import tracemalloc
from pathlib import Path
from subprocess import PIPE
from unittest.mock import Mock

import numpy as np
import pytest
from holding import same

import oddmul as om
from oddmul.cpu import compile, process, target, threads
from oddmul.cpu.staging import function
from oddmul.semiring import MIN_PLUS


def python(script, preamble="import numpy as np, oddmul as om\n", **environment):
    command = [sys.executable, "-c", preamble + textwrap.dedent(script)]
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


@pytest.mark.parametrize("lookup", [Mock(side_effect=RuntimeError), Mock(return_value=Path("~/.cache/oddmul"))])
def test_a_user_with_no_home(lookup, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ODDMUL_CACHE_DIR")
    monkeypatch.setattr(compile.platformdirs, "user_cache_path", lookup)
    assert (answer(1), os.listdir()) == (101, [])


def test_a_cache_that_can_only_be_read(compilations, monkeypatch):
    def refuse(*_):
        raise PermissionError

    answer(1)
    monkeypatch.setattr(Path, "write_bytes", refuse)  # permissions would not stop root
    assert [answer(1), answer(2), answer(2), len(compilations)] == [101, 102, 102, 3]


def test_a_cache_left_by_another_llvm_is_not_used(compilations, monkeypatch):
    with monkeypatch.context() as older:
        older.setattr(compile.llvm, "llvm_version_info", (14, 0, 0))
        answer(1)
    assert [answer(1), answer(1), len(compilations)] == [101, 101, 2]


def test_eight_processes_fill_one_cache_together(tmp_path):
    script = "import oddmul as om; print(flush=True); input(); print(om.BitMatrix([1, 0, 1]).count())"
    options = {"env": {**os.environ, "ODDMUL_CACHE_DIR": str(tmp_path / "new")}, "stdin": PIPE, "stdout": PIPE}
    children = [subprocess.Popen([sys.executable, "-c", script], text=True, bufsize=1, **options) for _ in range(8)]
    for child in children:
        child.stdout.readline()
    for child in children:
        child.stdin.write("go\n")
    assert [child.communicate(timeout=300)[0] for child in children] == ["2\n"] * 8
    assert {path.suffix for path in (tmp_path / "new").iterdir()} == {".kernel"}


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


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_from_torch_before_oddmul_is_imported():
    script = """
        import os, signal, numpy as np, torch
        torch.set_num_threads(2)
        a = torch.ones(1000, 1000) + 1
        if os.fork() == 0:
            signal.alarm(60)
            import oddmul as om
            print(int(om.semiring.matmul(a, a, om.semiring.MIN_PLUS)[0, 0]), flush=True)
            os._exit(0)
        os.wait()
    """
    assert python(script, preamble="", ODDMUL_NUM_THREADS="2") == "4"


def test_an_interrupt_stops_the_work_and_leaves_the_library_usable():
    def interrupt(amount):
        raise KeyboardInterrupt

    a, out = np.broadcast_to(np.float32(1), (6000, 6000)), np.zeros((6000, 6000), np.float32)
    with pytest.raises(KeyboardInterrupt), threads.Settings(interrupt, False):
        om.semiring.matmul(a, a, MIN_PLUS, out=out)
    written = np.count_nonzero(out)
    same(om.semiring.matmul(a[:300, :300], a[:300, :300], MIN_PLUS), np.full((300, 300), 2))
    assert 0 < written == np.count_nonzero(out) < out.size


def test_an_operand_is_let_go_when_the_call_returns():
    for _ in range(50):
        with mmap.mmap(-1, 4 * 200 * 200) as memory:  # which cannot close while an array is on it
            a = np.frombuffer(memory, np.float32).reshape(200, 200)
            assert not om.semiring.matmul(a, a, MIN_PLUS).any()
            del a


def test_progress_adds_up(capsys, rng):
    a = rng.random((600, 600)) < 0.5
    for product in (
        om.binary.hamming,
        om.gf2.matmul,
        lambda x, y, **o: om.semiring.matmul(1.0 * x, 1.0 * y, MIN_PLUS, **o),
    ):
        reports = []
        with threads.Settings(reports.append, False):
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


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "9900000 100000"}, 16),
        ("0::/jobs/a", {"jobs/a/cpu.max": "max 100000", "jobs/cpu.max": "10000 100000"}, 1),
        ("4:cpu,cpuacct:/docker/1", {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 3),
        ("3:cpuset:/\n1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
        (None, {}, 16),
    ],
)
def test_a_containers_quota_bounds_the_threads(tmp_path, monkeypatch, groups, files, cores):
    for name, text in (files | ({"cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    for name in "_PROCESS", "_GROUPS":
        monkeypatch.setattr(process, name, tmp_path)
    for name in "ODDMUL_NUM_THREADS", "OMP_NUM_THREADS":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    assert threads._default_threads.__wrapped__() == cores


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
